project('checked', 'c', meson_version: '>=1.3', default_options: ['c_std=c99'])

subdir('model')
executable('check', 'check.c', dependencies: model_dep, install: true)
