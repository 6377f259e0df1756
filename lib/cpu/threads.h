// Parallel loops on a thread pool that someone else owns.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxops::cpu {

class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;
  using Body = std::function<void(int64_t begin, int64_t end)>;

  Threads(int64_t pool_size, Schedule schedule)
      : pool_size_(pool_size), schedule_(std::move(schedule)) {}

  // How many threads are worth waking for this much work.
  int64_t worth(double nanoseconds) const;

  // Covers [0, count) with calls of `body`, and returns when all have. `nanoseconds` is a rough
  // cost of one index. The caller works too, and waits only for ranges that are already running,
  // never for a queued task, so a busy pool cannot deadlock it.
  void for_ranges(int64_t count, double nanoseconds, const Body& body) const;

 private:
  int64_t pool_size_;
  Schedule schedule_;
};

}  // namespace jaxops::cpu
