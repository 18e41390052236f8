// Spreads members over teams of threads. Threads divide samples or parameters among them, and never the terms
// of a sum, so their number does not change a single bit of a result.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "panel.hpp"

#if defined(__linux__)
#include <pthread.h>
#include <sched.h>
#endif
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace corral {

struct alignas(64) Meeting {
  std::atomic<size_t> arrivals{0};
};

// Of a whole team, and of each of its halves.
using Meetings = std::array<Meeting, 3>;

// The core on which each thread was last seen.
class Seats {
 public:
  explicit Seats(size_t threads) : cores_(threads) {
    for (std::atomic<int>& core : cores_) core = kUnknown;
  }

  void take(size_t thread) {
#if defined(__linux__)
    const int core = sched_getcpu();
    if (cores_[thread].load(std::memory_order_relaxed) != core) cores_[thread] = core;
#endif
  }

  // Whether another thread may be waiting for this one's core.
  bool is_shared(size_t thread) const {
    const int own = cores_[thread];
    auto may_want = [=](int core) { return core == own || core == kUnknown; };
    return std::count_if(cores_.begin(), cores_.end(), may_want) > 1;
  }

 private:
  static constexpr int kUnknown = -1;
  std::vector<std::atomic<int>> cores_;
};

// One thread's place among all that were started together.
struct Seat {
  Seats* all;
  size_t thread;
};

// One thread's view of its team. All of a team's threads make the same calls, and each call returns once
// all of them have done their shares.
class Team {
 public:
  Team() = default;
  Team(Meeting* meetings, size_t rank, size_t size, Seat seat)
      : meetings_(meetings), rank_(rank), size_(size), seat_(seat) {}

  // How many samples a team works on at once. Scratch memory needs no more room than this.
  static size_t wave(size_t team_size) { return team_size * kBlock; }
  static size_t larger_half(size_t team_size) { return divide_up(team_size, 2); }
  size_t wave() const { return wave(size_); }

  // Runs work(0, team) and work(1, team), each with half of the threads. A half cannot be halved again.
  template <class Work>
  void both(Work work) const {
    if (size_ == 1) {
      for (int half : {0, 1}) work(half, *this);
      return;
    }
    const size_t first = larger_half(size_);
    const int half = rank_ >= first;
    work(half, half ? Team(meetings_ + 2, rank_ - first, size_ - first, seat_)
                    : Team(meetings_ + 1, rank_, first, seat_));
    meet();
  }

  // Runs work(span) for the samples from `first`, which starts a block, to `end`.
  template <class Work>
  void each_span(size_t first, size_t end, Work work) const {
    constexpr size_t kNarrowest = 16;  // A cache line, so that no two threads write to one.
    size_t width = kBlock;
    while (width > kNarrowest && width / 2 * size_ >= end - first) width /= 2;
    for (; first < end; first += size_ * width) {
      const size_t own = first + rank_ * width;
      if (own < end) work(Span{own, std::min(width, end - own)});
      meet();
    }
  }

  // Runs work(first, end) for each thread's equal share of `count` things.
  template <class Work>
  void each_share(size_t count, Work work) const {
    work(count * rank_ / size_, count * (rank_ + 1) / size_);
    meet();
  }

  // Runs work(stretch) for stretches of parameters that follow one another, sharing them out by their sizes.
  template <class Stretch, class Work>
  void each_stretch(const std::vector<Stretch>& stretches, Work work) const {
    const size_t total = stretches.back().offset + stretches.back().size;
    for (const Stretch& stretch : stretches) {
      if (size_ == 1 || (stretch.offset + stretch.size / 2) * size_ / total == rank_) work(stretch);
    }
    meet();
  }

  template <class Work>
  void once(Work work) const {
    if (rank_ == 0) work();
    meet();
  }

 private:
  void meet() const {
    if (size_ == 1) return;
    seat_.all->take(seat_.thread);
    std::atomic<size_t>& arrivals = meetings_->arrivals;
    const size_t complete = (arrivals.fetch_add(1, std::memory_order_acq_rel) / size_ + 1) * size_;
    auto is_complete = [&] {
      for (int spins = 0; spins < 2000; ++spins) {
        if (arrivals.load(std::memory_order_acquire) >= complete) return true;
      }
      return false;
    };
    if (is_complete()) return;
    // The others are microseconds away, unless one needs this core. To give way for no reason would hand the
    // core to any other process for its whole turn, which is milliseconds.
    const auto patience = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
    do {
      if (seat_.all->is_shared(seat_.thread) || std::chrono::steady_clock::now() > patience)
        std::this_thread::yield();
    } while (!is_complete());
  }

  Meeting* meetings_ = nullptr;
  size_t rank_ = 0, size_ = 1;
  Seat seat_{};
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

// Sends new threads to other cores than their parent's. Linux often leaves one beside it, and takes longer to
// move it than a short kernel runs.
class Usher {
#if defined(__linux__)
 public:
  void send_off(std::thread& thread) const {
    cpu_set_t others = allowed_;
    CPU_CLR(sched_getcpu(), &others);
    if (CPU_COUNT(&others)) pthread_setaffinity_np(thread.native_handle(), sizeof others, &others);
  }

  // From then on, the calling thread may run wherever its parent may.
  void release() const { sched_setaffinity(0, sizeof allowed_, &allowed_); }

 private:
  static cpu_set_t own_cores() {
    cpu_set_t cores{};
    sched_getaffinity(0, sizeof cores, &cores);
    return cores;
  }
  const cpu_set_t allowed_ = own_cores();
#else
 public:
  void send_off(std::thread&) const {}
  void release() const {}
#endif
};

// Runs work(index) on `count` threads, this one included. If a thread cannot start, nothing runs.
template <class Work>
void run_threads(size_t count, Work work) {
  [[maybe_unused]] FlushDenormals flush;
  if (count == 1) return work(0);
  enum Signal { kWait, kGo, kCancel };
  std::atomic<Signal> signal{kWait};
  std::vector<std::thread> threads;
  const Usher usher;
  auto run = [&](size_t index) {
    while (signal == kWait) std::this_thread::yield();
    usher.release();
    [[maybe_unused]] FlushDenormals flush_too;
    if (signal == kGo) work(index);
  };
  try {
    for (size_t index = 1; index < count; ++index) usher.send_off(threads.emplace_back(run, index));
  } catch (...) {
    signal = kCancel;
    for (std::thread& thread : threads) thread.join();
    throw;
  }
  signal = kGo;
  work(0);
  for (std::thread& thread : threads) thread.join();
}

// Calls Runner(task, team_size).run(job, team) for each job. A Runner holds the scratch memory of one job at
// a time. Jobs get teams if there are threads to spare, and otherwise take turns.
template <class Runner, class Task>
void spread(const Task& task, size_t jobs, size_t threads) {
  const size_t teams = std::min(jobs, threads);
  if (teams == 0) return;
  const size_t team_size = threads / teams;
  std::vector<std::unique_ptr<Runner>> runners;
  for (size_t team = 0; team < teams; ++team) runners.push_back(std::make_unique<Runner>(task, team_size));
  std::vector<Meetings> meetings(teams);
  Seats seats(teams * team_size);
  std::atomic<size_t> next_job{0};
  run_threads(teams * team_size, [&](size_t index) {
    const size_t own = index / team_size;
    const Team team(meetings[own].data(), index % team_size, team_size, {&seats, index});
    seats.take(index);
    auto next = [&](size_t job) { return team_size > 1 ? job + jobs : teams + next_job++; };
    for (size_t job = own; job < jobs; job = next(job)) runners[own]->run(job, team);
  });
}

}  // namespace corral
