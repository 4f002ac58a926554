// The operations that Python can call by name.
#pragma once

#include <Python.h>

#include <functional>
#include <string_view>

#include "python/arguments.h"

namespace tg::python {

// An operation with its arguments. It holds addresses and no Python object, so it runs without the GIL.
using Call = std::function<void(const Machine&)>;

// Reads the arguments of the operation `name`.
Call prepare(std::string_view name, Arguments in);

}  // namespace tg::python
