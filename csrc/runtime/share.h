// Running whole sequences of steps side by side on a CPU, one thread each. What passes from one
// step to the next then stays in that thread's cache.
#pragma once

#include <exception>

#include "runtime/call.h"

namespace gradvar {

// Calls body(call, task) for each task, with a call of one thread that has its own workspace.
template <class Body>
void share_out(Call& call, i64 tasks, Body body) {
  gradvar_context alone = call.context();
  alone.threads = 1;
  alone.required_workspace = &alone.workspace_bytes;
  Call sizing(&alone);
  for (i64 task = 0; task < tasks; ++task) {
    const Call::Scope scope(sizing);
    body(sizing, task);
  }
  sizing.make_ready();
  alone.required_workspace = nullptr;
  alone.progress = [](void* worker, double) -> int {
    return !keep_going(*static_cast<Worker*>(worker), 0);
  };

  const Call::Scope scope(call);
  const Team team = call.team(tasks);
  const auto workspaces = call.reserve_per_thread<char>(team, alone.workspace_bytes);
  if (!call.ready()) return;
  std::vector<std::exception_ptr> raised(team.threads);
  parallel_for(team, tasks, [&](i64 task, Worker worker) {
    gradvar_context context = alone;
    context.workspace = own(workspaces, worker);
    context.progress_user = &worker;
    try {
      Call single(&context);
      single.make_ready();
      body(single, task);
    } catch (...) {
      raised[worker.index] = std::current_exception();
    }
  });
  for (const std::exception_ptr& each : raised) {
    if (each) std::rethrow_exception(each);
  }
}

}  // namespace gradvar
