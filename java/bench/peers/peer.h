// The peers' side of the conversation that Peer.java describes, and their timing.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <future>
#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace peer {

using Numbers = std::vector<double>;
// The samples of each figure.
using Answer = std::vector<Numbers>;

// The words of a request, after its name.
struct Request {
  std::vector<std::string> words;
  const std::string& text(size_t index) const { return words.at(index); }
  size_t count(size_t index) const { return std::stoull(words.at(index)); }
};

// Thrown where this machine cannot run a baseline.
struct Skip : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <class Work>
double seconds(Work&& work) {
  double start = now();
  work();
  return now() - start;
}

// The seconds of each of some runs, after one to warm up.
template <class Work>
Numbers warm_seconds(size_t repeats, Work&& work) {
  work();
  Numbers times(repeats);
  for (double& time : times) time = seconds(work);
  return times;
}

// Runs work(0) to work(threads - 1) at once, and passes on an exception from any.
template <class Work>
void in_parallel(size_t threads, Work&& work) {
  std::vector<std::future<void>> others;
  for (size_t i = 1; i < threads; i++) others.push_back(std::async(std::launch::async, [&work, i] { work(i); }));
  work(0);
  for (auto& other : others) other.get();
}

// JMH's schedule, from the first three words of a request.
struct Schedule {
  size_t warm_ups, iterations, millis;
  explicit Schedule(const Request& r) : warm_ups(r.count(0)), iterations(r.count(1)), millis(r.count(2)) {}

  // Operations a second in each iteration, as JMH counts them: the sum of the threads' rates.
  template <class Work>
  Numbers per_second(size_t threads, size_t operations_a_call, Work&& work) const {
    Numbers rates;
    for (size_t iteration = 0; iteration < warm_ups + iterations; iteration++) {
      Numbers each(threads);
      double deadline = now() + millis / 1e3;
      in_parallel(threads, [&](size_t thread) {
        double start = now(), end, calls = 0;
        do {
          work(thread);
          calls++;
        } while ((end = now()) < deadline);
        each[thread] = calls / (end - start);
      });
      double total = 0;
      for (double rate : each) total += rate;
      if (iteration >= warm_ups) rates.push_back(total * operations_a_call);
    }
    return rates;
  }
};

// Xorshift: quick enough to fill gigabytes.
struct Random {
  uint64_t state = 0x9e3779b97f4a7c15;
  uint64_t operator()() {
    state ^= state << 13;
    state ^= state >> 7;
    return state ^= state << 17;
  }
  void fill(void* memory, size_t bytes) { std::generate_n(static_cast<uint64_t*>(memory), bytes / 8, std::ref(*this)); }
};

inline void answer(const std::function<Answer()>& work) {
  std::ostringstream line;
  line.precision(12);
  try {
    const Answer figures = work();
    line << "ok";
    for (const Numbers& samples : figures) {
      for (size_t i = 0; i < samples.size(); i++) line << (i ? ',' : ' ') << samples[i];
    }
  } catch (const Skip& why) {
    line << "skip " << why.what();
  } catch (const std::exception& why) {
    line << "error " << why.what();
  }
  std::cout << line.str() << std::endl;
}

// Runs start, then answers requests until the input ends.
inline int serve(void (*start)(), const std::map<std::string, Answer (*)(const Request&)>& baselines) {
  answer([&] {
    start();
    return Answer{};
  });
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::string name;
    std::getline(words, name, '\t');
    Request request;
    for (std::string word; std::getline(words, word, '\t');) request.words.push_back(word);
    answer([&] { return baselines.at(name)(request); });
  }
  return 0;
}

}  // namespace peer
