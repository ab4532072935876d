/* The extension module. It checks each buffer's size, and releases the GIL around the work.
 * _native.pyi describes its functions. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <string.h>

#include "files.h"
#include "kernels.h"

static const struct kernels *kernels;

static int to_format(PyObject *name, void *format)
{
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);

    if (text && !(*(const struct float_format **)format = float_format_named(text)))
        PyErr_Format(PyExc_ValueError, "no kernel takes %s", text);
    return !PyErr_Occurred();
}

static int to_run(PyObject *shape, void *result)
{
    Py_ssize_t repeats, channels, inner, count;

    if (!PyArg_ParseTuple(shape, "nnn", &repeats, &channels, &inner))
        return 0;
    if (repeats < 1 || channels < 1 || inner < 1 || __builtin_mul_overflow(repeats, channels, &count) ||
        __builtin_mul_overflow(count, inner, &count)) {
        PyErr_SetString(PyExc_ValueError, "the shape is empty or too large");
        return 0;
    }
    *(struct channel_run *)result = (struct channel_run){(size_t)repeats, (size_t)channels, (size_t)inner};
    return 1;
}

static size_t count_of(struct channel_run run)
{
    return run.repeats * run.channels * run.inner;
}

static bool holds(const Py_buffer *buffer, size_t count, size_t size)
{
    const bool fits = (size_t)buffer->len % size == 0 && (size_t)buffer->len / size == count;

    if (!fits)
        PyErr_Format(PyExc_ValueError, "a buffer has %zd bytes, not %zu times %zu", buffer->len, count, size);
    return fits;
}

/* Releases the buffers, and returns the result unless an error is set. */
#define FINISH(result, ...) finish(result, (Py_buffer *[]){__VA_ARGS__, NULL})

static PyObject *finish(PyObject *result, Py_buffer **buffers)
{
    for (; *buffers; buffers++)
        PyBuffer_Release(*buffers);
    return PyErr_Occurred() ? NULL : Py_NewRef(result);
}

static PyObject *py_cast(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const struct float_format *from, *to;
    Py_buffer input, output;
    bool is_done = false;

    if (!PyArg_ParseTuple(arguments, "O&O&y*w*", to_format, &from, to_format, &to, &input, &output))
        return NULL;
    const size_t count = (size_t)input.len / from->size;
    if (holds(&input, count, from->size) && holds(&output, count, to->size)) {
        Py_BEGIN_ALLOW_THREADS
        is_done = kernels->cast(from, to, input.buf, output.buf, count);
        Py_END_ALLOW_THREADS
    }
    return FINISH(is_done ? Py_True : Py_False, &input, &output);
}

static PyObject *py_find_largest(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const struct float_format *from;
    struct channel_run run;
    Py_buffer input, largest;

    if (!PyArg_ParseTuple(arguments, "O&O&y*w*", to_format, &from, to_run, &run, &input, &largest))
        return NULL;
    if (holds(&input, count_of(run), from->size) && holds(&largest, run.channels, 4)) {
        Py_BEGIN_ALLOW_THREADS
        kernels->find_largest(from, run, input.buf, largest.buf);
        Py_END_ALLOW_THREADS
    }
    return FINISH(Py_None, &input, &largest);
}

static PyObject *py_quantize(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const struct float_format *from;
    struct channel_run run;
    Py_buffer input, scales, output;

    if (!PyArg_ParseTuple(arguments, "O&O&y*y*w*", to_format, &from, to_run, &run, &input, &scales, &output))
        return NULL;
    if (holds(&input, count_of(run), from->size) && holds(&scales, run.channels, 4) &&
        holds(&output, count_of(run), 1)) {
        Py_BEGIN_ALLOW_THREADS
        kernels->quantize(from, run, input.buf, scales.buf, output.buf);
        Py_END_ALLOW_THREADS
    }
    return FINISH(Py_None, &input, &scales, &output);
}

static PyObject *py_scale(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const struct float_format *from;
    struct channel_run run;
    Py_buffer input, factors, offsets, output;
    bool is_done = false;

    if (!PyArg_ParseTuple(arguments, "O&O&y*y*y*w*", to_format, &from, to_run, &run, &input, &factors, &offsets,
                          &output))
        return NULL;
    if (holds(&input, count_of(run), from->size) && holds(&factors, run.channels, 4) &&
        holds(&offsets, offsets.len ? run.channels : 0, 4) && holds(&output, count_of(run), 4)) {
        Py_BEGIN_ALLOW_THREADS
        is_done = kernels->scale(from, run, input.buf, factors.buf, offsets.len ? offsets.buf : NULL, output.buf);
        Py_END_ALLOW_THREADS
    }
    return FINISH(is_done ? Py_True : Py_False, &input, &factors, &offsets, &output);
}

static PyObject *py_add_product(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const struct float_format *from;
    struct channel_run sizes;
    Py_buffer input, left, right, output;
    Py_ssize_t column;
    float scale;
    bool is_done = false;

    if (!PyArg_ParseTuple(arguments, "O&O&nfy*y*y*w*", to_format, &from, to_run, &sizes, &column, &scale, &input,
                          &left, &right, &output))
        return NULL;
    const size_t rows = sizes.repeats, rank = sizes.channels, columns = sizes.inner;
    const size_t pitch = (size_t)right.len / 4 / rank;
    if (column < 0 || (size_t)column + columns > pitch) {
        PyErr_SetString(PyExc_ValueError, "the columns lie outside the right factor");
    } else if (holds(&input, rows * columns, from->size) && holds(&left, rows * rank, 4) &&
               holds(&right, rank * pitch, 4) && holds(&output, rows * columns, 4)) {
        const struct product product = {rows, rank, columns, pitch, left.buf, (char *)right.buf + 4 * column, scale};
        Py_BEGIN_ALLOW_THREADS
        is_done = kernels->add_product(from, product, input.buf, output.buf);
        Py_END_ALLOW_THREADS
    }
    return FINISH(is_done ? Py_True : Py_False, &input, &left, &right, &output);
}

static PyObject *py_quantize_blocks(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    struct block_format format = {0};
    Py_buffer description, input, importance, output;
    bool is_done = false;

    if (!PyArg_ParseTuple(arguments, "y*y*y*w*", &description, &input, &importance, &output))
        return NULL;
    if ((size_t)description.len == sizeof format)
        memcpy(&format, description.buf, sizeof format);
    if (!is_valid_block_format(&format)) {
        PyErr_SetString(PyExc_ValueError, "this describes no block type");
    } else {
        const size_t blocks = (size_t)output.len / format.size;
        if (holds(&output, blocks, format.size) && holds(&input, blocks, 4 * format.length) &&
            holds(&importance, importance.len ? blocks : 0, 4 * format.length)) {
            Py_BEGIN_ALLOW_THREADS
            is_done = kernels->quantize_blocks(&format, input.buf, importance.len ? importance.buf : NULL,
                                               output.buf, blocks);
            Py_END_ALLOW_THREADS
        }
    }
    return FINISH(is_done ? Py_True : Py_False, &description, &input, &importance, &output);
}

static bool are_transposable(const Py_buffer *input, const Py_buffer *output)
{
    const int last = input->ndim - 1;
    const Py_ssize_t size = input->itemsize;

    return last >= 1 && output->ndim == input->ndim && output->itemsize == size &&
           (size == 1 || size == 2 || size == 4 || size == 8) &&
           memcmp(input->shape, output->shape, (size_t)input->ndim * sizeof *input->shape) == 0 &&
           (input->shape[last] < 2 || input->strides[last] == size) &&
           (output->shape[last - 1] < 2 || output->strides[last - 1] == size);
}

static void transpose_from_axis(const Py_buffer *input, const Py_buffer *output, int axis, char *from, char *to)
{
    if (axis == input->ndim - 2) {
        kernels->transpose((struct rows){from, input->strides[axis]}, (struct rows){to, output->strides[axis + 1]},
                           (size_t)input->shape[axis], (size_t)input->shape[axis + 1], (size_t)input->itemsize);
        return;
    }
    for (Py_ssize_t index = 0; index < input->shape[axis]; index++)
        transpose_from_axis(input, output, axis + 1, from + index * input->strides[axis],
                            to + index * output->strides[axis]);
}

static PyObject *py_transpose(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *source, *target;
    Py_buffer input = {0}, output = {0};

    if (PyArg_ParseTuple(arguments, "OO", &source, &target) &&
        PyObject_GetBuffer(source, &input, PyBUF_STRIDED_RO) == 0 &&
        PyObject_GetBuffer(target, &output, PyBUF_STRIDED) == 0) {
        if (are_transposable(&input, &output)) {
            Py_BEGIN_ALLOW_THREADS
            transpose_from_axis(&input, &output, 0, input.buf, output.buf);
            Py_END_ALLOW_THREADS
        } else {
            PyErr_SetString(PyExc_ValueError, "the arrays differ, or are not contiguous along the right axes");
        }
    }
    return FINISH(Py_None, &input, &output);
}

static PyObject *py_read_runs(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int descriptor;
    Py_buffer offsets, output;
    Py_ssize_t size, pitch;
    size_t done = 0;

    if (!PyArg_ParseTuple(arguments, "iy*nw*n", &descriptor, &offsets, &size, &output, &pitch))
        return NULL;
    const size_t count = (size_t)offsets.len / sizeof(int64_t);
    if (count && (size < 1 || pitch < size || output.len < size || (size_t)((output.len - size) / pitch) < count - 1)) {
        PyErr_SetString(PyExc_ValueError, "the runs do not fit into the buffer");
    } else {
        Py_BEGIN_ALLOW_THREADS
        done = read_runs(descriptor, offsets.buf, count, (size_t)size, output.buf, (size_t)pitch);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&offsets);
    PyBuffer_Release(&output);
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(done);
}

static PyObject *py_suits_direct_writes(PyObject *Py_UNUSED(module), PyObject *folder)
{
    const char *path = PyBytes_AsString(folder);

    return path ? PyBool_FromLong(suits_direct_writes(path)) : NULL;
}

static PyObject *py_preallocate(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int descriptor;
    long long start, stop;

    if (!PyArg_ParseTuple(arguments, "iLL", &descriptor, &start, &stop))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    preallocate(descriptor, start, stop);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *py_copy_past_cache(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_buffer input, output;

    if (!PyArg_ParseTuple(arguments, "y*w*", &input, &output))
        return NULL;
    if (holds(&output, (size_t)input.len, 1)) {
        Py_BEGIN_ALLOW_THREADS
        copy_past_cache(input.buf, output.buf, (size_t)input.len);
        Py_END_ALLOW_THREADS
    }
    return FINISH(Py_None, &input, &output);
}

static PyObject *py_takes(PyObject *Py_UNUSED(module), PyObject *name)
{
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);

    return text ? PyBool_FromLong(float_format_named(text) != NULL) : NULL;
}

static PyObject *py_instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    PyObject *names = PyList_New(0);

    for (size_t index = 0; names && supported_kernels(index); index++) {
        PyObject *name = PyUnicode_FromString(supported_kernels(index)->name);
        if (!name || PyList_Append(names, name) < 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *py_use(PyObject *Py_UNUSED(module), PyObject *name)
{
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);

    for (size_t index = 0; text && supported_kernels(index); index++) {
        if (strcmp(supported_kernels(index)->name, text) == 0) {
            kernels = supported_kernels(index);
            Py_RETURN_NONE;
        }
    }
    return text ? PyErr_Format(PyExc_ValueError, "this CPU cannot run %s", text) : NULL;
}

static PyMethodDef functions[] = {
    {"cast", py_cast, METH_VARARGS, NULL},
    {"find_largest", py_find_largest, METH_VARARGS, NULL},
    {"quantize", py_quantize, METH_VARARGS, NULL},
    {"scale", py_scale, METH_VARARGS, NULL},
    {"add_product", py_add_product, METH_VARARGS, NULL},
    {"quantize_blocks", py_quantize_blocks, METH_VARARGS, NULL},
    {"transpose", py_transpose, METH_VARARGS, NULL},
    {"read_runs", py_read_runs, METH_VARARGS, NULL},
    {"suits_direct_writes", py_suits_direct_writes, METH_O, NULL},
    {"preallocate", py_preallocate, METH_VARARGS, NULL},
    {"copy_past_cache", py_copy_past_cache, METH_VARARGS, NULL},
    {"takes", py_takes, METH_O, NULL},
    {"instruction_sets", py_instruction_sets, METH_NOARGS, NULL},
    {"use", py_use, METH_O, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void)
{
    kernels = supported_kernels(0);
    return PyModule_Create(&definition);
}
