#include "engine/analysis/values/statistics.h"

#include "engine/analysis/values/damage.h"
#include "engine/analysis/values/histogram.h"
#include "engine/analysis/values/quantity.h"
#include "engine/analysis/values/sweep.h"
#include "engine/layout/layout_index.h"
#include "engine/support/text.h"

#include <fnmatch.h>

#include <cmath>
#include <map>
#include <set>

namespace shardscope {
namespace {

using kernels::Tally;
using Scale = GrowingHistogram::Scale;

/// What is known of one quantity, over a chunk or over all chunks so far.
struct Figures {
    explicit Figures(int bins) : linear(Scale::Linear, bins), logarithmic(Scale::Logarithmic, bins) {}

    void append(const Figures& later, Index offset) {
        tally.append(later.tally, offset);
        linear.merge(later.linear);
        logarithmic.merge(later.logarithmic);
        for (const auto& [rank, part] : later.ranks)
            ranks[rank].append(part, 0);
        error = error.empty() ? later.error : error;
    }

    Tally tally;
    GrowingHistogram linear;
    GrowingHistogram logarithmic;
    std::map<int, Tally> ranks;
    std::string error;
};

struct Subject {
    std::vector<Quantity> quantities;
    /// Both vectors have an entry for each quantity.
    std::vector<std::optional<Quantity>> baselines;
    std::vector<Figures> figures;
};

void rehearse(const Quantity& quantity, Range range, Scout& scout) {
    for (const Content* content : {quantity.content, quantity.second})
        if (content)
            scout.read({*quantity.tensor, *content, quantity.replica}, range);
}

/// One thread's readers.
struct Worker {
    Worker(SourceFiles& files, SourceFiles& baselineFiles) : reader(files), baselineReader(baselineFiles) {}

    std::span<const float> read(const Quantity& quantity, const std::optional<Quantity>& baseline) {
        const std::span<const float> values = reader.read(quantity);
        if (!baseline)
            return values;
        difference.resize(values.size());
        std::ranges::transform(values, baselineReader.read(*baseline), difference.begin(), std::minus<>());
        return difference;
    }

    ChunkReader reader;
    ChunkReader baselineReader;
    std::vector<float> difference;
};

std::vector<const Tensor*> selectTensors(const Layout& layout, const std::vector<std::string>& patterns) {
    std::set<const Tensor*> chosen;
    const TensorsByName byName(layout);
    for (const std::string& pattern : patterns) {
        if (const Tensor* named = byName.find(pattern)) {
            chosen.insert(named);
            continue;
        }
        bool matched = false;
        for (const Tensor& tensor : layout.tensors) {
            if (::fnmatch(pattern.c_str(), tensor.name.c_str(), 0) == 0) {
                chosen.insert(&tensor);
                matched = true;
            }
        }
        if (!matched)
            refuse("no tensor is called {} or matches it; `shardscope inspect` lists them", pattern);
    }
    std::vector<const Tensor*> tensors;
    for (const Tensor& tensor : layout.tensors)
        if (patterns.empty() || chosen.contains(&tensor))
            tensors.push_back(&tensor);
    return tensors;
}

std::vector<Subject> selectSubjects(const Layout& layout, const StatisticsRequest& request) {
    std::vector<Subject> subjects;
    std::set<std::string> available;
    for (const Tensor* tensor : selectTensors(layout, request.tensors)) {
        std::vector<std::string> names = quantitiesOf(*tensor);
        available.insert(names.begin(), names.end());
        std::erase(names, quantity_name::masterMinusWeight);
        Subject subject;
        for (const std::string& name : request.signalNames.empty() ? names : request.signalNames)
            if (std::optional<Quantity> quantity = findQuantity(layout, *tensor, name))
                subject.quantities.push_back(std::move(*quantity));
        subject.figures.assign(subject.quantities.size(), Figures(request.bins));
        subject.baselines.resize(subject.quantities.size());
        if (!subject.quantities.empty())
            subjects.push_back(std::move(subject));
    }
    if (subjects.empty() && !available.empty())
        refuse("no such tensor has {}; there is {}", join(request.signalNames, " or "),
               join({available.begin(), available.end()}, ", "));
    return subjects;
}

void attachBaselines(std::vector<Subject>& subjects, const Layout& baseline) {
    const TensorsByName byName(baseline);
    for (Subject& subject : subjects) {
        for (std::size_t i = 0; i < subject.quantities.size(); ++i) {
            try {
                const Quantity& quantity = subject.quantities[i];
                subject.baselines[i] = counterpartOf(quantity, baseline, byName.find(quantity.tensor->name));
            } catch (const Error& error) {
                subject.figures[i].error = error.what();
            }
        }
    }
}

Figures measure(const Layout& layout, const StatisticsRequest& request, const Quantity& quantity, Range range,
                std::span<const float> values) {
    Figures figures(request.bins);
    figures.tally = kernels::tally(values);
    if (request.bins > 0) {
        figures.linear = {Scale::Linear, request.bins, values, figures.tally};
        figures.logarithmic = {Scale::Logarithmic, request.bins, values, figures.tally};
    }
    if (request.perRank) {
        for (const auto& [rank, run] : ownersOf(layout, *quantity.tensor, *quantity.content, range)) {
            const auto part = values.subspan(run.begin - range.begin, run.size());
            figures.ranks[rank].append(run == range ? figures.tally : kernels::tally(part), 0);
        }
    }
    return figures;
}

QuantityStatistics report(const std::string& tensor, const std::string& quantity, const Figures& figures) {
    QuantityStatistics statistics{.tensor = tensor, .signal = quantity, .error = figures.error};
    if (!figures.error.empty())
        return statistics;
    statistics.summary = summaryOf(figures.tally);
    if (!tensor.empty() && figures.tally.finite() > 0) {
        statistics.minAt = figures.tally.minAt;
        statistics.maxAt = figures.tally.maxAt;
    }
    if (!tensor.empty() && figures.tally.nonFinite() > 0)
        statistics.firstNonFiniteAt = figures.tally.firstNonFinite;
    statistics.histogram = figures.linear.result();
    statistics.logHistogram = figures.logarithmic.result();
    for (const auto& [rank, tally] : figures.ranks)
        statistics.ranks.push_back({rank, summaryOf(tally)});
    return statistics;
}

StatisticsReply report(const std::vector<Subject>& subjects, int bins) {
    StatisticsReply reply;
    std::vector<std::string> order;
    std::map<std::string, Figures> totals;
    for (const Subject& subject : subjects) {
        for (std::size_t i = 0; i < subject.quantities.size(); ++i) {
            const Quantity& quantity = subject.quantities[i];
            reply.tensors.push_back(report(quantity.tensor->name, quantity.name, subject.figures[i]));
            const auto [total, added] = totals.try_emplace(quantity.name, bins);
            total->second.append(subject.figures[i], 0);
            if (added)
                order.push_back(quantity.name);
        }
    }
    for (const std::string& name : order)
        reply.totals.push_back(report({}, name, totals.at(name)));
    return reply;
}

} // namespace

Summary summaryOf(const Tally& tally) {
    Summary summary{tally.count, tally.zeros, tally.nans, tally.infinities};
    if (tally.finite() > 0) {
        summary.min = tally.min;
        summary.max = tally.max;
        summary.mean = tally.sum / static_cast<double>(tally.finite());
        summary.norm = std::sqrt(tally.squares);
        summary.rms = std::sqrt(tally.squares / static_cast<double>(tally.finite()));
    }
    return summary;
}

StatisticsReply computeStatistics(const Layout& layout, const Layout* baseline, const StatisticsRequest& request,
                                  Task& task) {
    if (request.bins < 0 || request.bins == 1 || request.bins > maxHistogramBins)
        refuse("a histogram has 2 to {} bins, not {}", maxHistogramBins, request.bins);
    std::vector<Subject> subjects = selectSubjects(layout, request);
    if (baseline)
        attachBaselines(subjects, *baseline);
    std::vector<SweepRange> stretches;
    Index bytes = 0;
    for (const Subject& subject : subjects) {
        const Index count = elementsOf(subject.quantities.front().tensor->shape);
        stretches.push_back({stretches.size(), {0, count}});
        for (const Quantity& quantity : subject.quantities)
            bytes = checkedAdd(bytes, bytesOf(quantity.content->dtype, count));
    }

    SourceFiles files(layout);
    SourceFiles baselineFiles(baseline ? *baseline : layout);
    const bool whole = layout.whole() && baselineFiles.layout().whole();
    auto workers = perWorker<Worker>(files, baselineFiles);
    task.begin("Measuring", bytes);
    const auto rehearseOwn = [&](const SweepRange& chunk, Scout& scout) {
        for (const Quantity& quantity : subjects[chunk.item].quantities)
            rehearse(quantity, chunk.range, scout);
    };
    const auto rehearseBaseline = [&](const SweepRange& chunk, Scout& scout) {
        for (const std::optional<Quantity>& quantity : subjects[chunk.item].baselines)
            if (quantity)
                rehearse(*quantity, chunk.range, scout);
    };
    sweep(stretches, {{files, rehearseOwn}, {baselineFiles, rehearseBaseline}},
          [&](const SweepRange& chunk, int index) -> Fold {
              Subject& subject = subjects[chunk.item];
              Worker& worker = workers[index];
              worker.reader.moveTo(chunk.range);
              worker.baselineReader.moveTo(chunk.range);
              std::vector<Figures> figures(subject.quantities.size(), Figures(request.bins));
              for (std::size_t i = 0; i < figures.size(); ++i) {
                  const Quantity& quantity = subject.quantities[i];
                  figures[i].error = damageIn(whole, [&] {
                      if (!baseline || subject.baselines[i])
                          figures[i] = measure(layout, request, quantity, chunk.range,
                                               worker.read(quantity, subject.baselines[i]));
                  });
                  task.advance(bytesOf(quantity.content->dtype, chunk.range.size()));
              }
              return [&subject, figures = std::move(figures), offset = chunk.range.begin] {
                  for (std::size_t i = 0; i < figures.size(); ++i)
                      subject.figures[i].append(figures[i], offset);
              };
          });
    files.checkUnchanged();
    if (baseline)
        baselineFiles.checkUnchanged();
    return report(subjects, request.bins);
}

} // namespace shardscope
