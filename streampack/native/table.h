/* Compiles every kernel for one instruction set. The file that includes this defines:
 *
 *   TABLE, NAME   the table's symbol, and the name that STREAMPACK_KERNELS takes
 *   TARGET        the attribute that lets a function use the instructions
 *   LANES         how many f32 fit into a vector
 *
 * It may also define the macros in vectors.h that stand for single instructions.
 */
#include "blocks.h"
#include "casts.h"
#include "channels.h"
#include "low_rank.h"
#include "transposes.h"

const struct kernels TABLE = {
    .name = NAME,
    .cast = cast,
    .find_largest = find_largest,
    .quantize = quantize,
    .scale = scale,
    .add_product = add_product,
    .transpose = transpose,
    .quantize_blocks = quantize_blocks,
};
