// One call of an operation: its checked context, its workspace and, on a GPU, its launch plan.
#pragma once

#include <string>
#include <vector>

#include "core/portable.h"
#include "core/status.h"
#include "cpu/threads.h"

namespace gradvar {

// The product of sizes, refused if it could not be addressed.
i64 checked_product(i64 a, i64 b, const char* what);

struct Kernel {
  const char* source;
  std::string name;
  int threads;
  size_t shared_bytes;
};

// An operation is gone through twice: once to size the workspace, and once to run on the CPU or to
// list launches. Each step reserves its scratch memory and then stops unless `ready()`, so the code
// that sizes the workspace is the code that uses it.
class Call {
 public:
  explicit Call(const gradvar_context* context);

  bool on_gpu() const { return context_.device == GRADVAR_CUDA; }
  const gradvar_context& context() const { return context_; }
  int multiprocessors() const { return multiprocessors_; }
  // What the kernels were compiled for, such as 80, which may be older than the card.
  int architecture() const;

  // Refuses a tensor that this device cannot address. Returns the number of its elements.
  i64 check_tensor(const gradvar_tensor& tensor, const char* name, int least_axes,
                   bool integers = false) const;

  // The threads for `tasks` independent tasks.
  Team team(i64 tasks) const;

  // For an operation of many steps: from here on, the steps report this much of it as done.
  // A negative fraction lets them report their own again.
  void report_as(double fraction) { reported_ = fraction; }

  // NULL while the workspace is only being sized.
  template <class T>
  T* reserve(i64 count) {
    return static_cast<T*>(reserve_bytes(checked_product(count, sizeof(T), "the workspace")));
  }

  // `count` elements for each thread of the team, on cache lines of their own.
  template <class T>
  PerThread<T> reserve_per_thread(const Team& team, i64 count) {
    const i64 stride = round_up(count, 128);
    return {reserve<T>(checked_product(stride, team.threads, "the workspace")), stride};
  }

  // Gives back what was reserved during its life. Launches run in order, so that holds for a GPU.
  class Scope {
   public:
    explicit Scope(Call& call) : call_(call), reserved_(call.reserved_) {}
    ~Scope() { call_.reserved_ = reserved_; }

   private:
    Call& call_;
    size_t reserved_;
  };

  bool ready() const { return ready_; }

  // Ends the sizing pass. False when the caller asked for nothing more.
  bool make_ready();

  template <class Parameters>
  void launch(const Kernel& kernel, i64 blocks, const Parameters& parameters) {
    static_assert(sizeof(Parameters) <= 4096, "CUDA's limit on a kernel's arguments");
    if (ready_ && blocks > 0) {
      plan_.push_back(
          {kernel, blocks, {reinterpret_cast<const char*>(&parameters), sizeof parameters}});
    }
  }

  void submit_plan() const;

 private:
  struct Step {
    Kernel kernel;
    i64 blocks;
    std::string parameters;
  };

  void* reserve_bytes(i64 bytes);

  const gradvar_context& context_;
  int multiprocessors_ = 0;
  mutable int architecture_ = 0;  // asked for only when needed, since that loads a kernel
  bool ready_ = false;
  double reported_ = -1;
  size_t reserved_ = 0, peak_ = 0;
  std::vector<Step> plan_;
};

// The body of every exported operation.
template <class Operation>
gradvar_status run(const gradvar_context* context, Operation&& operation) noexcept {
  return guarded([&] {
    Call call(context);
    operation(call);
    if (!call.make_ready()) return;
    operation(call);
    call.submit_plan();
  });
}

}  // namespace gradvar
