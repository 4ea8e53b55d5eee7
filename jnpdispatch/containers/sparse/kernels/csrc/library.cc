// What the library exports: handlers for XLA, and C functions for ctypes.
//
// A program does not hold a pattern's indices, so it compiles as quickly for any size. It names its
// form by a digest. XLA looks that up when it loads the program, which then shares the form.

#include <map>
#include <mutex>
#include <string>
#include <system_error>

#include "calls.h"
#include "direct.h"
#include "listed_calls.h"
#include "matrix.h"
#include "pair.h"
#include "shard.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace jnpdispatch;
using direct::Fronts, direct::GivenPlan, direct::Planned, direct::Standards, direct::Step;

namespace {

using Handle = std::shared_ptr<const Named>;
using Bytes = Span<const uint8_t>;
using Ints = Span<const int32_t>;
using Longs = Span<const int64_t>;

std::mutex names_lock;
std::multimap<std::string, std::weak_ptr<const Named>, std::less<>> names;

// Outside a program there is no pool of XLA's to use.
Pool OwnThreads() {
  static const int64_t threads = std::thread::hardware_concurrency();
  return Pool(threads, [](std::function<void()> help) {
    try {
      std::thread(std::move(help)).detach();
    } catch (const std::system_error&) {  // the caller then does this share too
    }
  });
}

template <typename Kind>
const Kind& As(const Handle& handle) {
  const Kind* found = dynamic_cast<const Kind*>(handle.get());
  Require(found, "a name stands for something else");
  return *found;
}

struct Loaded {
  static inline ffi::TypeId id = {};
  Handle form;
};

ffi::ErrorOr<std::unique_ptr<Loaded>> Load(std::string_view name, int64_t) {
  const std::lock_guard lock(names_lock);
  for (auto [at, end] = names.equal_range(name); at != end; ++at) {
    if (Handle form = at->second.lock()) return std::make_unique<Loaded>(Loaded{form});
  }
  return ffi::Unexpected(AsError(
      "this program's pattern is not in this process. To move a program, use jax.export, or "
      "compile it under np.options(native=False)."));
}

ffi::Error RunStatic(ffi::ThreadPool pool, Loaded* loaded, ffi::AnyBuffer first,
                     ffi::AnyBuffer second, ffi::Result<ffi::AnyBuffer> result, std::string_view,
                     int64_t output) {
  return AsError(Try([&] {
    const Type type = TypeOf(first);
    Contract(As<Form>(loaded->form), type, output, Read(first, type), Read(second, type),
             Read(*result, type), XlaThreads(pool));
  }));
}

ffi::Error RunPlanned(ffi::ThreadPool pool, Loaded* loaded, ffi::AnyBuffer values,
                      ffi::AnyBuffer factors, ffi::AnyBuffer sides,
                      ffi::Result<ffi::AnyBuffer> result, ffi::ResultBuffer<ffi::PRED> passed,
                      std::string_view, int64_t step) {
  return AsError(Try([&] {
    const Type type = TypeOf(values);
    const auto in_doubles = [](const ffi::AnyBuffer& factors) {
      Buffer read = Read(factors, TypeOf(factors));
      if (TypeOf(factors) == Type::kFloat32) read.length /= 2;
      return read;
    };
    const Buffer out = Step(step) == Step::kFactorise ? in_doubles(*result) : Read(*result, type);
    Require(int64_t(passed->element_count()) == out.batch, "the flags do not fit the batch");
    RunDirect(As<Planned>(loaded->form), type, Step(step), Read(values, type), in_doubles(factors),
              Read(sides, type), out, passed->typed_data(), XlaThreads(pool));
  }));
}

ffi::Error RunShard(ffi::AnyBuffer first, ffi::AnyBuffer second, ffi::Buffer<ffi::S32> rows,
                    ffi::Buffer<ffi::S32> columns, ffi::Result<ffi::AnyBuffer> result,
                    int64_t height, int64_t width, int64_t output) {
  return AsError(Try([&] {
    const Shard form(height, width, {rows.typed_data(), int64_t(rows.element_count())},
                     {columns.typed_data(), int64_t(columns.element_count())});
    const Type type = TypeOf(first);
    Contract(form, type, output, Read(first, type), Read(second, type), Read(*result, type),
             Pool());
  }));
}

// As ctypes passes a pattern in compressed rows.
struct Compressed {
  int64_t width;
  Longs pointers;
  Ints columns;
  int64_t size;
  Ints slots;

  Rows rows() const { return Rows(width, pointers, columns); }
  Storage storage() const { return Storage(columns.size, size, slots); }
};

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    load_form, Load,
    ffi::Ffi::BindInstantiate().Attr<std::string_view>("name").Attr<int64_t>("output"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(run_form, RunStatic,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Ctx<ffi::State<Loaded>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<std::string_view>("name")
                                  .Attr<int64_t>("output"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(run_direct, RunPlanned,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Ctx<ffi::State<Loaded>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::Buffer<ffi::PRED>>()
                                  .Attr<std::string_view>("name")
                                  .Attr<int64_t>("output"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(run_shard, RunShard,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<int64_t>("height")
                                  .Attr<int64_t>("width")
                                  .Attr<int64_t>("output"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(run_listed, RunListed, BindListed().Attr<int64_t>("output"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(run_ordering, RunOrdering, BindListed());
XLA_FFI_DEFINE_HANDLER_SYMBOL(run_owners, RunOwners, BindListed());
XLA_FFI_DEFINE_HANDLER_SYMBOL(run_product_pattern, RunProductPattern, BindListed());

XLA_FFI_DEFINE_HANDLER_SYMBOL(run_check, RunCheck,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Ret<ffi::BufferR0<ffi::PRED>>()
                                  .Attr<std::string_view>("before")
                                  .Attr<std::string_view>("after"));
#pragma GCC visibility pop

EXPORT const void* state_type_id() { return &Loaded::id; }
EXPORT const void* state_type_info() {
  static constexpr auto info = ffi::MakeTypeInfo<Loaded>();
  return &info;
}

EXPORT const char* instruction_set() { return HasAvx2() ? "AVX2" : "baseline"; }

EXPORT const char* make_matrix(Handle** made, int64_t height, int64_t width, Longs diagonals,
                               Bytes bits, Longs groups, Ints rows, Ints columns) {
  return Try([&] {
    *made = new Handle(new Matrix(height, width, diagonals, bits, groups, rows, columns));
  });
}

EXPORT const char* make_pair(Handle** made, const Compressed* a, const Compressed* b,
                             const Compressed* c) {
  return Try([&] {
    *made = new Handle(new Pair(Factors(a->rows(), b->rows()), c->rows(),
                                {a->storage(), b->storage(), c->storage()}));
  });
}

EXPORT const char* name_form(const Handle* form, const char* name) {
  return Try([&] {
    const std::lock_guard lock(names_lock);
    for (auto at = names.begin(); at != names.end();) {
      at = at->second.expired() ? names.erase(at) : std::next(at);
    }
    names.emplace(name, *form);
  });
}

EXPORT void drop_form(Handle* form) { delete form; }

EXPORT const char* contract(const Handle* form, int64_t type, int64_t output, const Buffer* first,
                            const Buffer* second, const Buffer* result) {
  return Try([&] {
    Contract(As<Form>(*form), Type(type), output, *first, *second, *result, OwnThreads());
  });
}

EXPORT void use_blas(const direct::Blas* given) { direct::blas = *given; }

EXPORT const char* make_plan(Handle** made, const GivenPlan* given, const Standards* standards) {
  return Try([&] {
    *made = new Handle(
        new Planned(std::make_shared<Fronts>(*given), {}, given->columns.size, *standards));
  });
}

// The same plan, for values in a leaf's order, and with a copy of the factors if any are given.
EXPORT const char* make_stored_plan(Handle** made, const Handle* plan, Ints slots, int64_t length,
                                    Span<const double> factors, int64_t is_complex) {
  return Try([&] {
    const Planned& planned = As<Planned>(*plan);
    auto stored = std::make_shared<Planned>(planned.plan, slots, length, planned.standards);
    if (factors.size) {
      stored->factors = is_complex
                            ? direct::Factors<direct::Complex128>::UsedPart(*planned.plan, factors)
                            : direct::Factors<double>::UsedPart(*planned.plan, factors);
    }
    *made = new Handle(std::move(stored));
  });
}

EXPORT int64_t doubles_of_factors(const Handle* plan, int64_t is_complex) {
  const Fronts& fronts = *As<Planned>(*plan).plan;
  return is_complex ? direct::Factors<direct::Complex128>::Length(fronts)
                    : direct::Factors<double>::Length(fronts);
}

EXPORT const char* run_step(const Handle* plan, int64_t type, int64_t step, const Buffer* values,
                            const Buffer* factors, const Buffer* sides, const Buffer* result,
                            Span<bool> passed) {
  return Try([&] {
    Require(passed.size == result->batch, "the flags do not fit the batch");
    RunDirect(As<Planned>(*plan), Type(type), Step(step), *values, *factors, *sides, *result,
              passed.data, OwnThreads());
  });
}

EXPORT const char* count_product(const Compressed* a, const Compressed* b, Span<int64_t> lengths) {
  return Try([&] { Factors(a->rows(), b->rows()).CountRows(lengths, OwnThreads()); });
}

EXPORT const char* list_product(const Compressed* a, const Compressed* b, Longs pointers,
                                Span<int32_t> columns) {
  return Try([&] { Factors(a->rows(), b->rows()).ListColumns(pointers, columns, OwnThreads()); });
}
