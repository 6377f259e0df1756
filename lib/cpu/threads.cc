#include "cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <thread>

#include "core/portable.h"

namespace jaxops::cpu {
namespace {

// Waking a thread takes about this long, so each should get at least as much work.
constexpr double kWakeNanoseconds = 25e3;
// Enough that a late or slow thread leaves little for the others to wait on.
constexpr int64_t kRangesPerThread = 8;

// Outlives the loop, because a helper may start after all the work is done.
struct Loop {
  const Threads::Body* body;
  int64_t count, range_size;
  int32_t ranges;
  std::atomic<int32_t> claimed = 0, done = 0;
  std::atomic_flag failed;
  std::exception_ptr failure;

  void work() {
    for (int32_t range; (range = claimed++) < ranges;) {
      try {
        (*body)(range* range_size, std::min(count, (range + 1) * range_size));
      } catch (...) {
        if (!failed.test_and_set()) failure = std::current_exception();
      }
      if (++done == ranges) done.notify_one();
    }
  }

  void wait() {
    const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    for (int32_t seen; (seen = done) < ranges;) {
      if (std::chrono::steady_clock::now() < patience) {
        std::this_thread::yield();
      } else {
        done.wait(seen);
      }
    }
  }
};

}  // namespace

int64_t Threads::worth(double nanoseconds) const {
  return std::max(1.0, std::min<double>(nanoseconds / kWakeNanoseconds, pool_size_));
}

void Threads::for_ranges(int64_t count, double nanoseconds, const Body& body) const {
  if (count == 0) return;
  const int64_t threads = std::min(worth(count * nanoseconds), count);
  if (threads == 1) return body(0, count);

  const auto loop = std::make_shared<Loop>();
  loop->body = &body;
  loop->count = count;
  loop->range_size = ceil_div(count, threads * kRangesPerThread);
  loop->ranges = ceil_div(count, loop->range_size);
  for (int64_t helper = 1; helper < threads; ++helper) schedule_([loop] { loop->work(); });
  loop->work();
  loop->wait();
  if (loop->failure) std::rethrow_exception(loop->failure);
}

}  // namespace jaxops::cpu
