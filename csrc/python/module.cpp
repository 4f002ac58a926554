// The Python module. It takes addresses and sizes as integers, which backends/native.py answers for.
#include <Python.h>

#include <memory>
#include <stdexcept>

#include "instruction_sets.h"
#include "operations.h"

namespace {

constexpr char kCapsuleName[] = "torch_gguf.BlockFormat";

// torch's thread pool. Read and written only with the GIL held.
struct {
  tg::Threads::ParallelFor parallel_for = nullptr;
  int32_t (*get_num_threads)(uint32_t*) = nullptr;
  bool used = false;
} pool;

struct PythonError {};  // the exception is already set

template <class Body>
PyObject* translate_errors(Body body) {
  try {
    return body();
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Reads a call's arguments in order.
class Arguments {
 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : items_(items), left_(count) {}

  int64_t integer() { return checked(PyLong_AsLongLong(next())); }
  tg::Dtype dtype() { return static_cast<tg::Dtype>(integer()); }

  template <class T = void>
  T* address() {
    return static_cast<T*>(checked(PyLong_AsVoidPtr(next())));
  }

  int64_t size() {
    const int64_t value = integer();
    if (value < 1) throw std::invalid_argument("the native kernels take no empty tensor");
    return value;
  }

  // A format, then the address, rows, columns and count of the matrices.
  tg::Weights weights() {
    const auto* format = static_cast<tg::BlockFormat*>(checked(PyCapsule_GetPointer(next(), kCapsuleName)));
    const tg::Weights weights{*format, address<uint8_t>(), size(), size(), size()};
    if (weights.columns % format->geometry.block_size) throw std::invalid_argument("a row must hold whole blocks");
    return weights;
  }

  tg::Operands operands() { return {address(), address(), size(), dtype(), integer() != 0}; }

  std::span<const int64_t> ids() {
    const int64_t* first = address<int64_t>();
    return {first, static_cast<size_t>(size())};
  }

 private:
  PyObject* next() {
    if (left_-- == 0) throw std::invalid_argument("too few arguments");
    return *items_++;
  }

  template <class T>
  static T checked(T value) {
    if (PyErr_Occurred()) throw PythonError{};
    return value;
  }

  PyObject* const* items_;
  Py_ssize_t left_;
};

template <class Operation>
PyObject* run_without_gil(Operation operation) {
  uint32_t threads = 1;
  if (pool.parallel_for) pool.get_num_threads(&threads);
  pool.used |= threads > 1;
  const tg::Machine machine{tg::chosen_instruction_set(), {pool.parallel_for, static_cast<int>(threads)}};
  {
    const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> released(PyEval_SaveThread(), PyEval_RestoreThread);
    operation(machine);
  }
  return Py_BuildValue("");
}

PyObject* dequantize(Arguments in) {
  const auto weights = in.weights();
  const auto dtype = in.dtype();
  void* out = in.address();
  return run_without_gil([&](const tg::Machine& machine) { tg::dequantize(machine, weights, dtype, out); });
}

PyObject* encode(Arguments in) {
  const auto weights = in.weights();
  const float* values = in.address<float>();
  const float* importance = in.address<float>();
  return run_without_gil([&](const tg::Machine& machine) {
    tg::encode(machine, weights.format, values, weights.count * weights.rows, weights.columns, importance,
               const_cast<uint8_t*>(weights.blocks));
  });
}

PyObject* gather(Arguments in) {
  const auto weights = in.weights();
  const auto ids = in.ids();
  const auto dtype = in.dtype();
  void* out = in.address();
  return run_without_gil([&](const tg::Machine& machine) { tg::gather(machine, weights, ids, dtype, out); });
}

PyObject* linear(Arguments in) {
  const auto weights = in.weights();
  const auto operands = in.operands();
  const void* bias = in.address();
  return run_without_gil([&](const tg::Machine& machine) { tg::linear(machine, weights, operands, bias); });
}

PyObject* experts(Arguments in) {
  const auto weights = in.weights();
  const auto operands = in.operands();
  const auto ids = in.ids();
  return run_without_gil([&](const tg::Machine& machine) { tg::experts(machine, weights, operands, ids); });
}

PyObject* use_threads(Arguments in) {
  const auto parallel_for = reinterpret_cast<decltype(pool.parallel_for)>(in.address());
  pool.get_num_threads = reinterpret_cast<decltype(pool.get_num_threads)>(in.address());
  pool.parallel_for = parallel_for;
  return Py_BuildValue("");
}

// A forked child inherits OpenMP's record of its parent's threads but not the threads, and would wait for them forever.
PyObject* after_fork(Arguments) {
  if (pool.used) pool.parallel_for = nullptr;
  return Py_BuildValue("");
}

PyObject* instruction_set(Arguments) { return PyUnicode_FromString(tg::chosen_instruction_set().name); }

PyObject* instruction_sets(Arguments) {
  const auto& sets = tg::usable_instruction_sets();
  PyObject* tuple = PyTuple_New(static_cast<Py_ssize_t>(sets.size()));
  for (size_t i = 0; tuple && i < sets.size(); ++i) {
    PyObject* name = PyUnicode_FromString(sets[i]->name);
    if (!name || PyTuple_SetItem(tuple, static_cast<Py_ssize_t>(i), name) < 0) Py_CLEAR(tuple);
  }
  return tuple;
}

PyObject* load_format(PyObject*, PyObject* arguments) {
  const char* name;
  PyObject* codebook;
  if (!PyArg_ParseTuple(arguments, "sS", &name, &codebook)) return nullptr;
  return translate_errors([&] {
    const std::span table(reinterpret_cast<const int8_t*>(PyBytes_AsString(codebook)),
                          static_cast<size_t>(PyBytes_Size(codebook)));
    auto format = std::make_unique<tg::BlockFormat>(name, table);
    PyObject* capsule = PyCapsule_New(format.get(), kCapsuleName, [](PyObject* self) {
      delete static_cast<tg::BlockFormat*>(PyCapsule_GetPointer(self, kCapsuleName));
    });
    if (capsule) format.release();
    return capsule;
  });
}

template <PyObject* (*function)(Arguments)>
PyMethodDef method(const char* name, const char* doc) {
  const auto call = +[](PyObject*, PyObject* const* items, Py_ssize_t count) {
    return translate_errors([&] { return function(Arguments(items, count)); });
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)), METH_FASTCALL, doc};
}

PyMethodDef methods[] = {
    method<dequantize>("dequantize", "dequantize(*weights, dtype, out)"),
    method<encode>("encode", "encode(*weights, values, importance)"),
    method<gather>("gather", "gather(*weights, ids, id_count, dtype, out)"),
    method<linear>("linear", "linear(*weights, x, out, tokens, dtype, fast, bias)"),
    method<experts>("experts", "experts(*weights, x, out, tokens, dtype, fast, ids, id_count)"),
    method<use_threads>("use_threads", "use_threads(torch_parallel_for, torch_get_num_threads)"),
    method<after_fork>("after_fork", "Stops using threads that a fork has left behind."),
    method<instruction_set>("instruction_set", "The instruction set in use."),
    method<instruction_sets>("instruction_sets", "The instruction sets that this processor can run."),
    {"load_format", load_format, METH_VARARGS, "load_format(name, codebook)"},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "_torch_gguf_kernels",
                          "CPU kernels. `*weights` stands for: format, blocks, rows, columns, matrices.",
                          -1,
                          methods,
                          nullptr,
                          nullptr,
                          nullptr,
                          nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__torch_gguf_kernels() { return PyModule_Create(&definition); }
