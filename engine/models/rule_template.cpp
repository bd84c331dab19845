// Where no rule is known, the user gets a rule file to fill in.

#include "engine/models/split_rules.h"
#include "engine/support/printable.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <map>

namespace shardscope {

std::string patternFor(const std::string& name) {
    std::vector<std::string> parts = split(name, '.');
    for (std::string& part : parts)
        part = parseIndex(part) ? "\\d+" : RE2::QuoteMeta(part);
    return join(parts, "\\.");
}

std::vector<const Tensor*> namedTensorsOf(const Layout& layout) {
    std::vector<const Tensor*> tensors;
    for (const Tensor& tensor : layout.tensors)
        if (tensor.kind != TensorKind::Nameless)
            tensors.push_back(&tensor);
    return tensors;
}

RuleTemplate ruleTemplateOf(const Layout& layout, const std::string& userRules) {
    const std::vector<const Tensor*> tensors = namedTensorsOf(layout);
    const SplitRules rules(layout.state.other, userRules, tensors);
    RuleTemplate result;
    std::vector<std::string> exceptions;
    std::vector<std::string> lines;
    std::map<std::string, std::pair<Json, std::size_t>> seen;
    for (const Tensor* tensor : tensors) {
        const Split split = tensor->split ? *tensor->split : rules.ruleFor(*tensor).split;
        if (split.kind == SplitKind::Unknown)
            result.unknown.push_back(tensor->name);
        const Shape& shape = split.shapes.empty() ? tensor->shape : split.shapes.front();
        // In a plain Sequential, the number is all that tells a norm from a linear layer.
        const std::pair kind(describeSplit(split), shape.size());
        const auto [first, isNew] = seen.try_emplace(patternFor(tensor->name), kind);
        if (!isNew && first->second == kind)
            continue;
        Json::Object rule = kind.first.object();
        rule.insert(rule.begin(), {"pattern", isNew ? first->first : RE2::QuoteMeta(tensor->name)});
        rule.emplace_back("shape", toJson(shape));
        (isNew ? lines : exceptions).push_back("    " + toText(rule));
    }
    lines.insert(lines.begin(), exceptions.begin(), exceptions.end());
    result.text = fmt::format("{{\n  \"version\": 1,\n  \"vocabulary_size\": {},\n  \"rules\": [\n{}\n  ]\n}}\n",
                              toText(toJson(rules.vocabularySize())), join(lines, ",\n"));
    return result;
}

void refuseMissingRules(const Layout& layout, const std::string& userRules) {
    const std::vector<const Tensor*> tensors = namedTensorsOf(layout);
    const SplitRules known(layout.state.other, userRules, tensors);
    for (const Tensor* tensor : tensors)
        if (const std::string reason = known.ruleFor(*tensor).undescribed; !reason.empty())
            refuseInLines({fmt::format("{} cannot be joined or cut anew. AutoTP says: {}.", tensor->name, reason),
                           "`reshape` can still change --dp and --zero-stage, at the same --tp."});
    const RuleTemplate rules = ruleTemplateOf(layout, userRules);
    std::vector<std::string> lines = split(trimmed(rules.text), '\n');
    lines.insert(lines.begin(),
                 {fmt::format("no split rule says how tensor parallelism divides {}: {}.",
                              counted(std::ssize(rules.unknown), "tensor"), joinFirst(rules.unknown, 3)),
                  "Save this as a file, replace each \"?\" by the axis that is cut (0 or 1), or by \"replicated\", "
                  "\"average\" or \"sum\", and give it with --rules.",
                  "A fused tensor also needs \"parts\", such as [1, 1] for a gated MLP, and a padded one "
                  "\"vocabulary\": true."});
    refuseInLines(std::move(lines));
}

} // namespace shardscope
