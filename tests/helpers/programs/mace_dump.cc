// Writes the graph and the embedded weights of a mace-cpp build to two files.
#include <fstream>
#include <iostream>

#include "model.h"

int main(int, char **paths) {
  std::ofstream(paths[1], std::ios::binary) << mace::model::CreateMultiNet()->SerializeAsString();
#ifdef EMBEDDED
  const char *data = reinterpret_cast<const char *>(mace::model::LoadModelData());
  if (!data || reinterpret_cast<uintptr_t>(data) % 4) return 3;
  std::ofstream(paths[2], std::ios::binary).write(data, mace::model::GetModelSize());
#endif
  std::cout << mace::model::ModelName() << " " << mace::model::ModelChecksum() << " "
            << mace::model::ModelBuildTime();
}
