#include "engine/analysis/doctor/layers.h"

#include "engine/support/text.h"

#include <cmath>
#include <unordered_map>

namespace shardscope {
namespace {

using kernels::Movement;
using kernels::Tally;

std::optional<double> rmsOf(const Tally& tally) {
    return tally.finite() > 0 ? std::optional(std::sqrt(tally.squares / static_cast<double>(tally.finite())))
                              : std::nullopt;
}

std::optional<double> largestOf(const Tally& tally) {
    return tally.finite() > 0 ? std::optional<double>(std::max(std::abs(tally.min), std::abs(tally.max)))
                              : std::nullopt;
}

std::optional<double> changeOf(const std::vector<const Evidence*>& tensors, std::optional<Movement> Evidence::* field) {
    Movement total;
    for (const Evidence* evidence : tensors)
        total = total + (evidence->*field).value_or(Movement());
    return total.before > 0 ? std::optional(std::sqrt(total.change / total.before)) : std::nullopt;
}

Layer summarize(std::string_view name, const std::vector<const Evidence*>& tensors) {
    Layer layer{.statistics = {.layer = std::string(name), .tensors = std::ssize(tensors)}};
    LayerStatistics& statistics = layer.statistics;
    Tally weights;
    Tally momentum;
    Tally variance;
    Tally update;
    Index largest = -1;
    for (const Evidence* evidence : tensors) {
        const Tensor& tensor = *evidence->tensor;
        const Index elements = elementsOf(tensor.shape);
        statistics.elements += elements;
        statistics.tensor = elements > largest ? tensor.name : statistics.tensor;
        largest = std::max(largest, elements);
        for (const Tally& tally : evidence->tallies)
            statistics.nonFinite += tally.nonFinite();
        const Content* best = tensor.kind == TensorKind::Buffer && tensors.size() > 1 ? nullptr : tensor.bestWeights();
        for (const auto& [total, content] : {std::pair(&weights, best),
                                             {&momentum, tensor.find(role::expAvg)},
                                             {&variance, tensor.find(role::expAvgSq)}})
            if (const Tally* tally = evidence->tallyOf(content))
                total->append(*tally, 0);
        update.append(evidence->update, 0);
        if (evidence->update.squares > (layer.mostUpdated ? layer.mostUpdated->update.squares : 0))
            layer.mostUpdated = evidence;
    }
    statistics.weightRms = rmsOf(weights);
    statistics.weightMax = largestOf(weights);
    statistics.expAvgRms = rmsOf(momentum);
    statistics.updateRms = rmsOf(update);
    statistics.updateMax = largestOf(update);
    if (variance.finite() > 0) {
        statistics.expAvgSqMean = variance.sum / static_cast<double>(variance.finite());
        statistics.untouched = static_cast<double>(variance.zeros) / static_cast<double>(variance.count);
    }
    layer.activeElements = update.finite() - update.zeros;
    layer.activeUpdateRms =
        layer.activeElements > 0 ? std::sqrt(update.squares / static_cast<double>(layer.activeElements)) : 0;
    layer.change = {statistics.layer, statistics.tensor, changeOf(tensors, &Evidence::weightMovement),
                    changeOf(tensors, &Evidence::expAvgMovement), changeOf(tensors, &Evidence::expAvgSqMovement)};
    return layer;
}

} // namespace

std::string_view layerOf(std::string_view tensorName) {
    const std::size_t lastDot = tensorName.rfind('.');
    for (std::size_t begin = 0, end = 0; (end = tensorName.find('.', begin)) != tensorName.npos; begin = end + 1)
        if (parseIndex(tensorName.substr(begin, end - begin)))
            return tensorName.substr(0, end);
    const bool endsInNumber = lastDot != tensorName.npos && parseIndex(tensorName.substr(lastDot + 1));
    return endsInNumber ? tensorName : tensorName.substr(0, lastDot);
}

double medianOfPositive(std::vector<double> values) {
    std::erase_if(values, [](double value) { return !std::isfinite(value) || value <= 0; });
    if (values.empty())
        return 0;
    const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
    std::ranges::nth_element(values, middle);
    return *middle;
}

std::vector<UpdateOutlier> findUpdateOutliers(const std::vector<UpdateSize>& layers) {
    constexpr Index fewestElements = 16;
    constexpr double highest = 5;
    constexpr double lowest = 0.05;
    std::vector<double> sizes;
    for (const UpdateSize& layer : layers)
        if (layer.elements >= fewestElements)
            sizes.push_back(layer.rms);
    const double median = medianOfPositive(sizes);
    std::vector<UpdateOutlier> outliers;
    for (std::size_t at = 0; sizes.size() >= 3 && at < layers.size(); ++at) {
        const UpdateSize& layer = layers[at];
        const double ratio = layer.rms / median;
        if (layer.elements < fewestElements || !(ratio > highest || ratio < lowest))
            continue;
        outliers.push_back(
            {at,
             ratio > 1,
             {.severity = Severity::Warning,
              .code = "update_outlier",
              .message = fmt::format(
                  "the update of layer {} has an RMS of {:.3g}, which is {:.3g} times the median layer's {:.3g}",
                  layer.layer, layer.rms, ratio, median),
              .advice = ratio > 1 ? "Its variance lags behind its gradients, as before a loss spike. Consider a "
                                    "lower beta2 or learning rate."
                                  : "It hardly trains: its gradients have shrunk, or are below eps. Consider a "
                                    "lower eps or beta2."}});
    }
    // Without this order, many idle layers would crowd out the one that explodes.
    std::ranges::stable_sort(outliers, std::greater(),
                             [&](const UpdateOutlier& each) { return layers[each.layer].rms; });
    return outliers;
}

std::vector<Layer> layersOf(const Examination& examination) {
    std::vector<std::string_view> order;
    std::unordered_map<std::string_view, std::vector<const Evidence*>> members;
    for (const Evidence& evidence : examination.tensors) {
        if (evidence.replica > 0 || !evidence.readError.empty() ||
            std::ranges::all_of(evidence.tallies, [](const Tally& tally) { return tally.count == 0; }))
            continue;
        const std::string_view name =
            evidence.tensor->kind == TensorKind::Nameless ? evidence.tensor->name : layerOf(evidence.tensor->name);
        if (members[name].empty())
            order.push_back(name);
        members[name].push_back(&evidence);
    }
    std::vector<Layer> layers;
    for (const std::string_view name : order)
        layers.push_back(summarize(name, members[name]));
    return layers;
}

std::vector<LayerChange> rankChanges(const std::vector<LayerStatistics>& before, const std::vector<Layer>& after) {
    std::unordered_map<std::string_view, const LayerStatistics*> earlier;
    for (const LayerStatistics& layer : before)
        earlier[layer.layer] = &layer;
    std::vector<LayerChange> changes;
    for (const Layer& layer : after) {
        const auto found = earlier.find(layer.statistics.layer);
        if (found == earlier.end())
            continue;
        LayerChange& change = changes.emplace_back(layer.change);
        if (found->second->updateRms > 0 && layer.statistics.updateRms)
            change.updateRatio = *layer.statistics.updateRms / *found->second->updateRms;
        change.score = layer.statistics.nonFinite > found->second->nonFinite ? INFINITY : 0;
    }
    for (const auto field :
         {&LayerChange::weights, &LayerChange::expAvg, &LayerChange::expAvgSq, &LayerChange::updateRatio}) {
        std::vector<double> values;
        for (const LayerChange& change : changes)
            values.push_back((change.*field).value_or(0));
        const double median = medianOfPositive(values);
        for (std::size_t i = 0; median > 0 && i < changes.size(); ++i)
            changes[i].score = std::max(changes[i].score, values[i] / median);
    }
    std::ranges::stable_sort(changes, std::greater(), &LayerChange::score);
    return changes;
}

} // namespace shardscope
