// The Python module. It runs an operation at once, or keeps it so that many can be replayed in one call.
#include <Python.h>

#include <stdexcept>
#include <vector>

#include "instruction_sets.h"
#include "python/calls.h"

namespace tg::python {
namespace {

constexpr char kCallsCapsule[] = "torch_gguf.Calls";
// Raised with every change to the functions here or in calls.cpp, and in backends/extension.py with it.
constexpr int kInterface = 8;

// torch's thread pool. Read and written only with the GIL held.
struct {
  Threads::ParallelFor parallel_for = nullptr;
  int32_t (*get_num_threads)(uint32_t*) = nullptr;
  bool used = false;
} pool;

template <class Body>
PyObject* translate_errors(Body body) {
  try {
    return body();
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::overflow_error& error) {
    PyErr_SetString(PyExc_OverflowError, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <class T>
PyObject* capsule_of(std::unique_ptr<T> value, const char* name) {
  PyObject* capsule = PyCapsule_New(value.get(), name, [](PyObject* self) {
    delete static_cast<T*>(PyCapsule_GetPointer(self, PyCapsule_GetName(self)));
  });
  if (capsule) value.release();
  return capsule;
}

std::string_view text(Arguments& in) {
  Py_ssize_t size = 0;
  const char* start = checked(PyUnicode_AsUTF8AndSize(in.next(), &size));
  return {start, static_cast<size_t>(size)};
}

Call read_call(Arguments in) {
  const std::string_view name = text(in);
  return prepare(name, in);
}

PyObject* run_without_gil(std::span<const Call> calls) {
  uint32_t threads = 1;
  if (pool.parallel_for) pool.get_num_threads(&threads);
  pool.used |= threads > 1;
  const Machine machine{chosen_instruction_set(), {pool.parallel_for, static_cast<int>(threads)}};
  {
    const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> released(PyEval_SaveThread(), PyEval_RestoreThread);
    const auto run_all = [&](const Threads& shared) {
      for (const Call& call : calls) call({machine.set, shared});
    };
    calls.size() > 1 ? machine.threads.together(run_all) : run_all(machine.threads);
  }
  return Py_BuildValue("");
}

PyObject* run(Arguments in) {
  const Call call = read_call(in);
  return run_without_gil({&call, 1});
}

PyObject* keep(Arguments in) {
  auto calls = std::make_unique<std::vector<Call>>();
  while (!in.empty()) {
    PyObject* tuple = in.next();
    if (PyCapsule_IsValid(tuple, kCallsCapsule)) {
      const auto& kept = *static_cast<std::vector<Call>*>(PyCapsule_GetPointer(tuple, kCallsCapsule));
      calls->insert(calls->end(), kept.begin(), kept.end());
      continue;
    }
    std::vector<PyObject*> items(checked(PyTuple_Size(tuple)));
    for (Py_ssize_t i = 0; i < std::ssize(items); ++i) items[i] = PyTuple_GetItem(tuple, i);
    calls->push_back(read_call({items.data(), std::ssize(items)}));
  }
  return capsule_of(std::move(calls), kCallsCapsule);
}

PyObject* replay(Arguments in) {
  return run_without_gil(*static_cast<std::vector<Call>*>(checked(PyCapsule_GetPointer(in.next(), kCallsCapsule))));
}

PyObject* interface_version(Arguments) { return PyLong_FromLong(kInterface); }

PyObject* use_torch(Arguments in) {
  const auto parallel_for = reinterpret_cast<decltype(pool.parallel_for)>(in.address());
  pool.get_num_threads = reinterpret_cast<decltype(pool.get_num_threads)>(in.address());
  pool.parallel_for = parallel_for;
  const auto name = [](const char* spelled) { return checked(PyUnicode_InternFromString(spelled)); };
  torch = {
      checked(PyDict_Copy(in.next())), name("data_ptr"), name("dtype"), name("is_cpu"), name("shape"), name("stride")};
  return Py_BuildValue("");
}

// A forked child inherits OpenMP's record of its parent's threads but not the threads, and would wait for them forever.
PyObject* after_fork(Arguments) {
  if (pool.used) pool.parallel_for = nullptr;
  return Py_BuildValue("");
}

PyObject* instruction_set(Arguments) { return PyUnicode_FromString(chosen_instruction_set().name); }

PyObject* instruction_sets(Arguments) {
  const auto& sets = usable_instruction_sets();
  PyObject* tuple = PyTuple_New(static_cast<Py_ssize_t>(sets.size()));
  for (size_t i = 0; tuple && i < sets.size(); ++i) {
    PyObject* name = PyUnicode_FromString(sets[i]->name);
    if (!name || PyTuple_SetItem(tuple, static_cast<Py_ssize_t>(i), name) < 0) Py_CLEAR(tuple);
  }
  return tuple;
}

PyObject* load_format(Arguments in) {
  const std::string_view name = text(in);
  PyObject* codebook = in.next();
  const std::span table(reinterpret_cast<const int8_t*>(checked(PyBytes_AsString(codebook))),
                        static_cast<size_t>(PyBytes_Size(codebook)));
  return capsule_of(std::make_unique<BlockFormat>(name, table), kFormatCapsule);
}

template <PyObject* (*function)(Arguments)>
PyMethodDef method(const char* name, const char* doc) {
  const auto call = +[](PyObject*, PyObject* const* items, Py_ssize_t count) {
    return translate_errors([&] { return function(Arguments(items, count)); });
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)), METH_FASTCALL, doc};
}

PyMethodDef methods[] = {
    method<run>("run", "run(name, *arguments): runs an operation."),
    method<keep>("keep", "keep(*calls): joins earlier results, and calls whose tensors the caller keeps alive."),
    method<replay>("replay", "replay(kept): runs what `keep` returned."),
    method<interface_version>("interface_version", "Which version of the Python package this module fits."),
    method<use_torch>("use_torch", "use_torch(torch_parallel_for, torch_get_num_threads, dtypes)"),
    method<after_fork>("after_fork", "Stops using threads that a fork has left behind."),
    method<instruction_set>("instruction_set", "The instruction set in use."),
    method<instruction_sets>("instruction_sets", "The instruction sets that this processor can run."),
    method<load_format>("load_format", "load_format(name, codebook)"),
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "_torch_gguf_kernels",
                          "The CPU kernels of torch_gguf.",
                          -1,
                          methods,
                          nullptr,
                          nullptr,
                          nullptr,
                          nullptr};

}  // namespace
}  // namespace tg::python

PyMODINIT_FUNC PyInit__torch_gguf_kernels() { return PyModule_Create(&tg::python::definition); }
