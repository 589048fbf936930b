// The functions of cuda/async_copy.cuh. On a card a copy may land at any time up to its wait. So
// here its place turns into NaN when it starts, and gets its bytes only at that wait.
#include "cuda/async_copy.cuh"

namespace emulator {

void check_copies(Copy* const* lanes) {
  ++async_copies;
  const char* places[32];
  for (int lane = 0; lane < 32; ++lane) places[lane] = lanes[lane]->to;
  if (!check_shared_runs(places)) return;
  for (int lane = 0; lane < 32; ++lane) {
    if (reinterpret_cast<size_t>(lanes[lane]->from) % 16) error = "a copy's source is misaligned";
    std::memset(lanes[lane]->to, 0xff, 16);
  }
}

}  // namespace emulator

namespace gradvar {

GRADVAR_DEVICE void start_copy(char* to, const char* from, bool wanted) {
  const emulator::Copy copy{to, wanted ? from : nullptr, emulator::running->groups};
  emulator::with_warp(emulator::check_copies, copy);
  emulator::running->copies.push_back(copy);
}

GRADVAR_DEVICE void commit_copies() { ++emulator::running->groups; }

template <int Groups>
GRADVAR_DEVICE void wait_for_copies() {
  auto& copies = emulator::running->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + Groups < emulator::running->groups; ++copy) {
    copy->from ? std::memcpy(copy->to, copy->from, 16) : std::memset(copy->to, 0, 16);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace gradvar
