// Spreads jobs over threads. A job is written as two halves, which run side by side if threads are to spare
// and one after the other if not. The arithmetic is the same either way, so threads never change a result.
#pragma once

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace corral {

struct alignas(64) Meeting {
  std::atomic<size_t> arrivals{0};
};

class Team {
 public:
  Team() = default;
  Team(Meeting* meeting, int half) : meeting_(meeting), half_(half) {}

  // Runs work(0) and work(1), and returns when both are done.
  template <class Work>
  void both(Work work) {
    if (!meeting_) {
      work(0);
      work(1);
      return;
    }
    work(half_);
    expected_ += 2;
    meeting_->arrivals.fetch_add(1, std::memory_order_acq_rel);
    // The partner is microseconds away unless it has lost its core, and then it needs this one.
    for (int spins = 0; meeting_->arrivals.load(std::memory_order_acquire) < expected_; ++spins) {
      if (spins > 2000) std::this_thread::yield();
    }
  }

 private:
  Meeting* meeting_ = nullptr;
  int half_ = 0;
  size_t expected_ = 0;
};

// The moments of a dead ReLU decay into denormal numbers, which many x86 cores handle very slowly.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

// Runs work(index) on `count` threads, this one included. If a thread cannot start, nothing runs.
template <class Work>
void run_threads(size_t count, Work work) {
  enum Signal { kWait, kGo, kCancel };
  std::atomic<Signal> signal{kWait};
  std::vector<std::thread> threads;
  auto run = [&](size_t index) {
    while (signal == kWait) std::this_thread::yield();
    [[maybe_unused]] FlushDenormals flush;
    if (signal == kGo) work(index);
  };
  try {
    for (size_t index = 1; index < count; ++index) threads.emplace_back(run, index);
  } catch (...) {
    signal = kCancel;
    for (std::thread& thread : threads) thread.join();
    throw;
  }
  signal = kGo;
  run(0);
  for (std::thread& thread : threads) thread.join();
}

// Calls Runner(task).run(job, team) for each job. A Runner holds the scratch memory of one job at a time.
template <class Runner, class Task>
void spread(const Task& task, size_t jobs, size_t threads, bool in_halves = true) {
  const bool paired = in_halves && threads >= 2 * jobs;
  const size_t count = std::min(jobs, threads);
  if (count == 0) return;
  std::vector<Runner> runners;
  runners.reserve(count);
  for (size_t index = 0; index < count; ++index) runners.emplace_back(task);
  std::vector<Meeting> meetings(paired ? count : 0);
  std::atomic<size_t> next_job{0};
  run_threads(paired ? 2 * count : count, [&](size_t index) {
    if (paired) return runners[index / 2].run(index / 2, Team(&meetings[index / 2], index % 2));
    for (size_t job; (job = next_job++) < jobs;) runners[index].run(job, Team());
  });
}

}  // namespace corral
