#include "engine/analysis/damage.h"

#include "engine/analysis/sweep.h"
#include "engine/checkpoint/replicas.h"

namespace shardscope {

std::vector<TensorContent> contentsOf(const Layout& layout) {
    std::vector<TensorContent> contents;
    for (const Tensor& tensor : layout.tensors)
        for (const Content& content : tensor.contents)
            contents.emplace_back(&tensor, &content);
    return contents;
}

ReplicaReport checkReplicas(const Layout& layout, std::vector<TensorContent> contents, Task& task) {
    std::erase_if(contents, [](const TensorContent& entry) { return !hasEqualReplicas(*entry.second); });
    if (contents.empty())
        return {};
    Index bytes = 0;
    std::vector<Stretch> stretches;
    for (const auto& [tensor, content] : contents) {
        const Index copy = bytesOf(content->dtype, elementsOf(tensor->shape));
        bytes = checkedAdd(bytes, checkedMultiply(copy, std::ssize(content->replicas)));
        stretches.push_back({stretches.size(), {0, 1}});
    }
    task.begin("Comparing replicas", bytes);
    SourceFiles files(layout);
    auto readers = perWorker<TensorReader>(files);
    const bool whole = layout.whole();
    ReplicaReport report;
    sweep(stretches, [&](const Stretch& chunk, int worker) -> Fold {
        const TensorContent& entry = contents[chunk.item];
        std::optional<Finding> finding;
        const std::string loss = lossIn(
            whole, [&] { finding = compareReplicas(layout, *entry.first, *entry.second, readers[worker], task); });
        return [&report, finding, lost = !loss.empty()] {
            ++(lost ? report.lost : report.compared);
            if (finding)
                report.findings.push_back(*finding);
        };
    });
    return report;
}

Finding unreadableCheckpoint(std::string reason) {
    return {.code = "unreadable_checkpoint",
            .message = std::move(reason),
            .advice = "Restore it, or use another checkpoint."};
}

bool hasError(const std::vector<Finding>& findings) {
    return std::ranges::find(findings, Severity::Error, &Finding::severity) != findings.end();
}

void rankFindings(std::vector<Finding>& findings) {
    std::ranges::stable_sort(findings, std::greater(), &Finding::severity);
}

} // namespace shardscope
