#include "engine/analysis/doctor/layer_views.h"

#include "engine/analysis/values/damage.h"
#include "engine/analysis/values/statistics.h"
#include "engine/formats/locate.h"

namespace shardscope {
namespace {

/// A layer's name from a live model may lack the prefix that a wrapper gives it in the checkpoint.
std::vector<std::string> tensorsOfLayer(const Layout& layout, const std::string& layer) {
    std::vector<std::string> exact;
    std::vector<std::string> prefixed;
    for (const Tensor& tensor : layout.tensors) {
        const std::string_view own = layerOf(tensor.name);
        if (own == layer || tensor.name == layer)
            exact.push_back(tensor.name);
        else if (own.ends_with('.' + layer))
            prefixed.push_back(tensor.name);
    }
    const bool isOneLayer =
        std::ranges::all_of(prefixed, [&](const std::string& name) { return layerOf(name) == layerOf(prefixed[0]); });
    if (exact.empty() && (prefixed.empty() || !isOneLayer))
        refuse("{} has {} layer called {}", layout.location().string(), prefixed.empty() ? "no" : "more than one",
               layer);
    return exact.empty() ? prefixed : exact;
}

double largestMagnitudeOf(const QuantityStatistics& figures) {
    return figures.error.empty() ? std::max(-figures.summary.min, figures.summary.max) : -1;
}

} // namespace

WorstElementReply findWorstElement(const WorstElementRequest& request, const OpenFunction& open, Task& task) {
    const std::shared_ptr<const Layout> layout = open(request.checkpoint);
    StatisticsRequest asked{.tensors = tensorsOfLayer(*layout, request.layer)};
    if (!request.role.empty())
        asked.signalNames = {request.role};
    const std::string& first = asked.tensors.front();
    const std::string layer(layerOf(first));
    const std::string pattern = first == request.layer || first == layer ? globOfName(first) : globOfName(layer) + ".*";
    StatisticsReply figures = computeStatistics(*layout, nullptr, asked, task);
    for (const QuantityStatistics& own : figures.tensors)
        if (own.firstNonFiniteAt && own.signal != quantity_name::update)
            return {own.tensor, own.signal, own.firstNonFiniteAt, false, pattern};
    if (request.baseline)
        figures = computeStatistics(*layout, open(*request.baseline).get(), asked, task);
    const TensorsByName byName(*layout);
    std::erase_if(figures.tensors, [&](const QuantityStatistics& own) {
        const Content* weights = byName.find(own.tensor)->bestWeights();
        return request.role.empty() && (!weights || own.signal != weights->role);
    });
    if (figures.tensors.empty())
        return {.tensor = first, .pattern = pattern};
    const QuantityStatistics& worst = *std::ranges::max_element(figures.tensors, {}, largestMagnitudeOf);
    return {worst.tensor, worst.signal, worst.summary.max >= -worst.summary.min ? worst.maxAt : worst.minAt, true,
            pattern};
}

DistributionsReply measureDistributions(const DistributionsRequest& request, const OpenFunction& open, Task& task) {
    constexpr Index mostOthers = 11;
    const std::string own = open(request.checkpoint)->location().string();
    std::vector<CheckpointRef> checkpoints{request.checkpoint};
    const std::vector<Location> others =
        request.series.empty() ? std::vector<Location>() : checkpointsIn(request.series);
    const Index count = std::min(mostOthers, std::ssize(others));
    for (Index at = 0; at < count; ++at)
        if (const std::string path = others[at * (std::ssize(others) - 1) / std::max<Index>(1, count - 1)].string();
            !(own + '/').starts_with(path + '/'))
            checkpoints.push_back({.path = path, .rules = request.checkpoint.rules, .names = request.checkpoint.names});
    DistributionsReply reply;
    for (const CheckpointRef& checkpoint : checkpoints)
        damageIn(false, [&] {
            const std::shared_ptr<const Layout> layout = open(checkpoint);
            const StatisticsRequest asked{.tensors = tensorsOfLayer(*layout, request.layer),
                                          .signalNames = {std::string(role::expAvg), std::string(role::expAvgSq),
                                                          std::string(quantity_name::update)},
                                          .bins = 64};
            reply.steps.push_back({layout->location().string(), layout->state.step,
                                   computeStatistics(*layout, nullptr, asked, task).totals});
        });
    std::ranges::stable_sort(reply.steps, {}, &LayerDistribution::step);
    return reply;
}

} // namespace shardscope
