// What every handler needs: XLA's threads, buffers and errors, as ours.
#pragma once

#include <string>

#include "form.h"
#include "xla/ffi/api/ffi.h"

namespace jnpdispatch {

namespace ffi = xla::ffi;

// Returns what went wrong, or null.
template <typename F>
const char* Try(F f) {
  thread_local std::string problem;
  try {
    f();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  } catch (const std::logic_error& error) {
    return (problem = error.what()).c_str();
  }
}

inline Pool XlaThreads(ffi::ThreadPool& pool) {
  return Pool(pool.num_threads(),
              [&pool](std::function<void()> help) { pool.Schedule(std::move(help)); });
}

inline Type TypeOf(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return Type::kFloat32;
    case ffi::F64: return Type::kFloat64;
    case ffi::C64: return Type::kComplex64;
    case ffi::C128: return Type::kComplex128;
    default: throw std::invalid_argument("there is no kernel for this dtype");
  }
}

inline Buffer Read(const ffi::AnyBuffer& buffer, Type type) {
  const auto shape = buffer.dimensions();
  Require(shape.size() == 3 && TypeOf(buffer) == type, "an operand has the wrong rank or dtype");
  return {buffer.untyped_data(), shape[0], shape[1], shape[2]};
}

inline ffi::Error AsError(const char* problem) {
  if (!problem) return ffi::Error::Success();
  return ffi::Error::InvalidArgument(std::string("jnpdispatch's sparse product: ") + problem);
}

}  // namespace jnpdispatch
