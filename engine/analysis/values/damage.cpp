#include "engine/analysis/values/damage.h"

#include "engine/analysis/values/sweep.h"
#include "engine/layout/expression.h"
#include "engine/layout/replicas.h"
#include "engine/support/text.h"

#include <map>

namespace shardscope {

std::vector<TensorContent> contentsOf(const Layout& layout) {
    std::vector<TensorContent> contents;
    for (const Tensor& tensor : layout.tensors)
        for (const Content& content : tensor.contents)
            contents.emplace_back(&tensor, &content);
    return contents;
}

ReplicaReport checkReplicas(const Layout& layout, std::vector<TensorContent> contents, Task& task) {
    for (std::size_t index = 0, count = contents.size(); index < count; ++index)
        if (const auto [tensor, content] = contents[index]; content->replicas.empty() && content->expression)
            forEachStoredInput({*tensor, *content},
                               [&](const Values& input) { contents.emplace_back(&input.tensor, &input.content); });
    std::erase_if(contents, [](const TensorContent& entry) { return !hasEqualReplicas(*entry.second); });
    if (contents.empty())
        return {};
    Index bytes = 0;
    std::vector<SweepRange> stretches;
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
    sweep(stretches, {}, [&](const SweepRange& chunk, int worker) -> Fold {
        const TensorContent& entry = contents[chunk.item];
        std::optional<Finding> finding;
        const std::string readError = damageIn(
            whole, [&] { finding = compareReplicas(layout, *entry.first, *entry.second, readers[worker], task); });
        return [&report, finding, unreadable = !readError.empty()] {
            ++(unreadable ? report.unreadable : report.compared);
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

std::vector<Finding> condensed(std::vector<Finding> findings) {
    constexpr Index mostOfAKind = 10;
    struct Kind {
        Index count = 0;
        std::size_t rest = 0;
    };
    std::map<std::pair<std::string, Severity>, Kind> kinds;
    std::vector<Finding> kept;
    for (Finding& finding : findings) {
        Kind& kind = kinds[{finding.code, finding.severity}];
        if (++kind.count <= mostOfAKind + 1) {
            kind.rest = kept.size();
            kept.push_back(std::move(finding));
            continue;
        }
        Finding& rest = kept[kind.rest];
        if (!finding.tensors.empty() && (rest.tensors.empty() || rest.tensors.back() != finding.tensors.front()))
            rest.tensors.push_back(finding.tensors.front());
        std::ranges::move(finding.fix, std::back_inserter(rest.fix));
        rest = {.severity = rest.severity,
                .code = finding.code,
                .message = fmt::format("{} more findings of this kind", formatCount(kind.count - mostOfAKind)),
                .advice = finding.advice,
                .tensors = std::move(rest.tensors),
                .fix = std::move(rest.fix)};
    }
    return kept;
}

std::vector<Finding> warningsOf(const Layout& layout) {
    std::vector<Finding> warnings = layout.findings;
    std::erase_if(warnings, [](const Finding& finding) { return finding.severity != Severity::Warning; });
    return warnings;
}

void dropNewerCheckpointWarning(std::vector<Finding>& findings) {
    std::erase_if(findings, [](const Finding& finding) { return finding.code == "newer_checkpoint"; });
}

} // namespace shardscope
