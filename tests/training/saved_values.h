#pragma once

#include "engine/formats/open.h"
#include "engine/layout/tensor_reader.h"

#include <cmath>
#include <map>

namespace shardscope::testing {

using SavedValues = std::map<std::string, std::vector<float>>;

/// The path is a checkpoint or a safetensors file. The keys are "NAME" for weights and "ROLE:NAME" for the rest.
inline SavedValues savedValues(const fs::path& path) {
    const Layout layout = openCheckpoint(path);
    requireWhole(layout);
    SourceFiles files(layout);
    TensorReader reader(files);
    SavedValues values;
    for (const Tensor& tensor : layout.tensors)
        for (const Content& content : tensor.contents) {
            const bool isBest = &content == tensor.bestWeights();
            if (!isBest && !role::isMoment(content.role))
                continue;
            std::vector<float>& into = values[isBest ? tensor.name : content.role + ':' + tensor.name];
            into.resize(elementsOf(tensor.shape));
            reader.read({tensor, content}, {0, std::ssize(into)}, into.data());
        }
    return values;
}

/// The distance is the largest difference, or infinite if the two hold different tensors or a NaN.
inline double distance(const SavedValues& a, const SavedValues& b) {
    double largest = a.size() == b.size() && !a.empty() ? 0 : INFINITY;
    for (const auto& [name, values] : a) {
        const auto other = b.find(name);
        if (other == b.end() || other->second.size() != values.size())
            return INFINITY;
        for (std::size_t at = 0; at < values.size(); ++at) {
            const double difference = std::abs(double{values[at]} - other->second[at]);
            largest = std::isnan(difference) ? INFINITY : std::max(largest, difference);
        }
    }
    return largest;
}

} // namespace shardscope::testing
