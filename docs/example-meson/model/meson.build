# A build needs a folder of its own, so this rule is in a subdirectory.
outputs = ['model.h', 'model_ort.h', 'model.c', 'model_index.c', 'model_names.c', 'model_wiring.c', 'model_ops.c']
foreach number : range(16)
  outputs += f'model_tensors_@number@.c'
endforeach

converted = custom_target(
  'convert',
  input: get_option('model'),
  output: outputs,
  depfile: 'model.d',
  command: [
    find_program('streampack'), 'build', '@INPUT@', '-o', '@OUTDIR@', '--depfile', '@DEPFILE@',
    '--stable-names', '--incremental', '--embed', 'incbin',
  ],
)

# Link-time optimization would assemble the weights later, where the data file is not found.
model_lib = static_library('model', converted, c_args: '-fno-lto')
model_dep = declare_dependency(link_with: model_lib, sources: converted[0], include_directories: '.')
