#include "sampling.h"

#include <bit>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>

namespace tg {
namespace {

constexpr int64_t kFailed = -1;

std::span<int64_t> integers(const Tensor& x) {
  require(!x || (x.dtype == Dtype::kInt64 && x.is_contiguous()), "a sampler's tensor must be contiguous int64");
  return {reinterpret_cast<int64_t*>(x.data), x ? static_cast<size_t>(x.rows() * x.width()) : 0};
}

void penalize(std::span<float> scores, std::span<const int64_t> seen, float penalty) {
  std::vector<bool> is_done(scores.size());
  for (const int64_t id : seen) {
    if (id < 0 || id >= std::ssize(scores) || is_done[id]) continue;
    is_done[id] = true;
    scores[id] = scores[id] < 0 ? scores[id] * penalty : scores[id] / penalty;
  }
}

float kth_largest(std::vector<float> values, int64_t k) {
  if (k > std::ssize(values)) return -HUGE_VALF;
  std::nth_element(values.begin(), values.begin() + k - 1, values.end(), std::greater());
  return values[k - 1];
}

// Moves the `k` largest scores, and any that tie with the last, to the front. Returns their ids. Only the few blocks
// whose own largest is among the `k` largest can hold one.
std::vector<int64_t> keep_top_k(std::span<float> scores, const std::vector<float>& block_tops, int64_t k) {
  std::vector<int64_t> ids;
  std::vector<float> values;
  const float bound = kth_largest(block_tops, k);
  for (int64_t block = 0; block < std::ssize(block_tops); ++block) {
    if (block_tops[block] < bound) continue;
    const int64_t end = std::min<int64_t>(std::ssize(scores), (block + 1) * kScoreBlock);
    for (int64_t id = block * kScoreBlock; id < end; ++id) {
      if (scores[id] >= bound && scores[id] > -HUGE_VALF) ids.push_back(id), values.push_back(scores[id]);
    }
  }
  const float least = kth_largest(std::move(values), k);
  std::erase_if(ids, [&](int64_t id) { return scores[id] < least; });
  for (size_t i = 0; i < ids.size(); ++i) scores[i] = scores[ids[i]];
  return ids;
}

// Zeroes the smallest weights, as many as sum to at most `share` of all, but never the last. The weights are at most 1.
// A histogram finds the narrow range in which the cut lies, and only that is sorted.
void drop_tail(std::span<float> weights, double share) {
  constexpr int kShift = 19;
  const auto bin_of = [](float weight) { return std::bit_cast<uint32_t>(weight) >> kShift; };
  std::vector<double> masses(bin_of(1) + 1);
  for (const float weight : weights) masses[bin_of(weight)] += weight;
  double allowed = share * std::accumulate(masses.begin(), masses.end(), 0.0);
  uint32_t cut = 0;
  while (cut < bin_of(1) && masses[cut] <= allowed) allowed -= masses[cut++];
  std::vector<std::pair<float, size_t>> close;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (bin_of(weights[i]) == cut) close.emplace_back(weights[i], i);
    weights[i] = bin_of(weights[i]) < cut ? 0 : weights[i];
  }
  std::sort(close.begin(), close.end());
  for (size_t i = 0; i + 1 < close.size() && (allowed -= close[i].first) >= 0; ++i) weights[close[i].second] = 0;
}

// The first index at which the running sum of the weights passes `fraction` of their total.
int64_t draw(std::span<const float> weights, double fraction) {
  std::vector<double> sums(divide_up(std::ssize(weights), kScoreBlock));
  for (size_t block = 0; block < sums.size(); ++block) {
    const auto part = weights.subspan(block * kScoreBlock);
    sums[block] = std::reduce(part.begin(), part.begin() + std::min<int64_t>(kScoreBlock, std::ssize(part)), 0.0);
  }
  double left = fraction * std::accumulate(sums.begin(), sums.end(), 0.0);
  int64_t index = 0;
  for (size_t block = 0; block + 1 < sums.size() && left >= sums[block]; ++block)
    left -= sums[block], index += kScoreBlock;
  while (index + 1 < std::ssize(weights) && (left -= weights[index]) >= 0) ++index;
  while (weights[index] == 0) --index;  // Rounding may leave a little over.
  return index;
}

int64_t choose(const LayerKernels& kernels, const Sampling& p, std::span<float> scores, double fraction) {
  std::vector<float> block_tops(divide_up(std::ssize(scores), kScoreBlock));
  if (!kernels.block_tops(block_tops.data(), scores.data(), std::ssize(scores))) return kFailed;
  const auto best = std::max_element(block_tops.begin(), block_tops.end());
  if (p.temperature == 0)
    return std::find(scores.begin() + (best - block_tops.begin()) * kScoreBlock, scores.end(), *best) - scores.begin();
  if (std::isinf(*best)) return kFailed;

  const std::vector<int64_t> ids = p.top_k ? keep_top_k(scores, block_tops, p.top_k) : std::vector<int64_t>();
  const std::span weights = p.top_k ? scores.first(ids.size()) : scores;
  kernels.exponentials(weights.data(), std::ssize(weights), *best, p.temperature);
  if (p.top_p < 1) drop_tail(weights, 1.0 - p.top_p);
  if (p.min_p > 0) std::replace_if(weights.begin(), weights.end(), [&](float w) { return w < p.min_p; }, 0.0f);
  const int64_t index = draw(weights, fraction);
  return p.top_k ? ids[index] : index;
}

}  // namespace

void sample(const Machine& machine, const Sampling& p) {
  const auto next_ids = integers(p.next_ids), sequences = integers(p.sequences), finished = integers(p.finished);
  const auto unpenalized = integers(p.unpenalized);
  const auto draws = integers(p.draws), bans = integers(p.bans), ends = integers(p.ends);
  const int64_t batch = std::ssize(next_ids), vocabulary = p.logits.width(), capacity = p.sequences.width();
  int64_t& length = integers(p.length)[0];
  require(p.logits.as_rows().shape == Shape{1, 1, batch, vocabulary} && p.sequences.rows() == batch &&
              std::ssize(finished) == batch && p.draws.width() == batch && (!p.bans || p.bans.width() == 2) &&
              (!p.unpenalized || std::ssize(unpenalized) == batch) && length >= 0 && length < capacity &&
              p.top_k >= 0,
          "the tensors of a sampler do not fit together");

  const LayerKernels& kernels = *machine.set.layers;
  const Threads threads = machine.threads.limited(batch, 1);
  const Scratch<float> scratch(threads.count * vocabulary);
  threads.run(batch, [&](int64_t row, int worker) {
    const std::span scores(scratch.data() + worker * vocabulary, static_cast<size_t>(vocabulary));
    const auto sequence = sequences.subspan(row * capacity, capacity);
    int64_t token = p.padding;
    if (!finished[row]) {
      kernels.copy({reinterpret_cast<char*>(scores.data()), Dtype::kFloat32}, p.logits.row(0, 0, row), vocabulary);
      const int64_t skipped = p.unpenalized ? std::clamp<int64_t>(unpenalized[row], 0, length) : 0;
      if (p.penalty != 1) penalize(scores, sequence.first(length).subspan(skipped), p.penalty);
      for (size_t i = 0; i < bans.size(); i += 2) {
        if (bans[i] >= 0 && bans[i] < vocabulary && length < bans[i + 1]) scores[bans[i]] = -HUGE_VALF;
      }
      token = choose(kernels, p, scores, static_cast<double>(draws[length % p.draws.rows() * batch + row]) * 0x1p-53);
    }
    sequence[length] = token, next_ids[row] = std::max<int64_t>(token, 0);
    finished[row] |= std::find(ends.begin(), ends.end(), token) != ends.end();
  });
  ++length;
}

}  // namespace tg
