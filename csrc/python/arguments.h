// Python's objects as the kernels' arguments. Tensors are read through their Python attributes, so that no torch header
// is needed.
#pragma once

#include <Python.h>

#include <memory>
#include <span>

#include "matmul.h"

namespace tg::python {

constexpr char kFormatCapsule[] = "torch_gguf.BlockFormat";

struct PythonError {};  // the exception is already set

template <class T>
T checked(T value) {
  if (PyErr_Occurred()) throw PythonError{};
  return value;
}

using Owned = std::unique_ptr<PyObject, void (*)(PyObject*)>;
inline Owned owned(PyObject* object) {
  if (!object) throw PythonError{};
  return {object, Py_DecRef};
}

// Set once, with the GIL held.
struct Torch {
  PyObject* dtypes = nullptr;                            // from each torch dtype to its Dtype
  PyObject *data_ptr, *dtype, *is_cpu, *shape, *stride;  // the attributes' names
};
inline Torch torch;

// Reads a call's arguments in order.
class Arguments {
 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : items_(items), left_(count) {}

  bool empty() const { return left_ == 0; }

  PyObject* next() {
    require(left_-- > 0, "too few arguments");
    return *items_++;
  }

  int64_t integer() { return checked(PyLong_AsLongLong(next())); }
  bool flag() { return integer() != 0; }
  float number() { return static_cast<float>(checked(PyFloat_AsDouble(next()))); }
  void* address() { return checked(PyLong_AsVoidPtr(next())); }

  Tensor tensor() { return read(next()); }

  Tensor optional() {
    PyObject* object = next();
    return object == Py_None ? Tensor{} : read(object);
  }

  Tensor contiguous() {
    const Tensor view = tensor();
    require(view.is_contiguous(), "a kernel's tensor must be contiguous");
    return view;
  }

  // A format, then the blocks of a matrix or of a stack.
  Weights weights() {
    const auto& format = *static_cast<BlockFormat*>(checked(PyCapsule_GetPointer(next(), kFormatCapsule)));
    const Tensor blocks = contiguous();
    const Geometry& geometry = format.geometry;
    require(blocks.dtype == Dtype::kByte && blocks.width() % geometry.block_bytes == 0, "a row must hold whole blocks");
    return {format, reinterpret_cast<const uint8_t*>(blocks.data), blocks.shape[2],
            blocks.width() / geometry.block_bytes * geometry.block_size, blocks.shape[0] * blocks.shape[1]};
  }

  std::span<const int64_t> ids() {
    const Tensor view = contiguous();
    require(view.dtype == Dtype::kInt64, "ids must be int64");
    return {reinterpret_cast<const int64_t*>(view.data), static_cast<size_t>(view.rows() * view.width())};
  }

 private:
  static Tensor read(PyObject* object) {
    const auto attribute = [=](PyObject* name) { return owned(PyObject_GetAttr(object, name)); };
    const auto call = [=](PyObject* name) { return owned(PyObject_CallMethodObjArgs(object, name, nullptr)); };
    PyObject* dtype = PyDict_GetItem(torch.dtypes, attribute(torch.dtype).get());
    const Owned shape = attribute(torch.shape), strides = call(torch.stride);
    const Py_ssize_t dims = checked(PyTuple_Size(shape.get()));
    require(dtype && dims <= 4 && attribute(torch.is_cpu).get() == Py_True,
            "the native kernels take CPU tensors of up to four dimensions, and of the usual dtypes");
    Tensor view{static_cast<char*>(checked(PyLong_AsVoidPtr(call(torch.data_ptr).get()))),
                static_cast<Dtype>(PyLong_AsLong(dtype))};
    for (Py_ssize_t dim = 0; dim < dims; ++dim) {
      view.shape[4 - dims + dim] = checked(PyLong_AsLongLong(PyTuple_GetItem(shape.get(), dim)));
      view.strides[4 - dims + dim] =
          checked(PyLong_AsLongLong(PyTuple_GetItem(strides.get(), dim))) * size_of(view.dtype);
    }
    require(view.data && view.rows() * view.width() > 0, "the native kernels take no tensor that is empty or freed");
    return view;
  }

  PyObject* const* items_;
  Py_ssize_t left_;
};

}  // namespace tg::python
