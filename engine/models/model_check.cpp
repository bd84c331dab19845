#include "engine/models/model_check.h"

#include "engine/models/model_match.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <unordered_set>

namespace shardscope {
namespace {

std::string moduleOf(const std::string& name) {
    return name.substr(0, name.rfind('.'));
}

std::string withoutNumbers(std::string name) {
    static const RE2 number(R"(\.\d+\.)");
    RE2::GlobalReplace(&name, number, "..");
    return name;
}

class Checker {
public:
    Checker(const Layout& layout, const ModelMatch& match)
        : m_layout(layout), m_model(*layout.model), m_match(match),
          m_isQuantized(m_model.config.find("quantization_config") != nullptr) {
        for (const Tensor* tensor : match.unknown)
            m_otherModules.insert(moduleOf(tensor->name));
        for (const ModelMatch::Entry& entry : match.entries) {
            if (entry.matrices.empty())
                compare(entry.name, entry.tensor, entry.spec->shape);
            for (const auto& [part, tensor] : entry.matrices)
                compare(part.name, tensor, {part.box.size[1], part.box.size[2]});
            for (const Tensor* copy : entry.tiedCopies)
                m_untied.push_back(copy->name);
        }
        for (const Tensor* tensor : match.unknown)
            (m_kinds.contains(withoutNumbers(tensor->name)) ? m_surplus : m_foreign).push_back(tensor->name);
    }

    std::vector<Finding> findings(bool isBinding) const {
        // A model's own code, or a script that replaces modules, gives other tensors than its family has. And a lone
        // file need not be the model that a config beside it describes.
        static const RE2 modelFile(R"((pytorch_)?model\.(safetensors|bin))");
        const bool isStray = m_layout.files.size() == 1 && !RE2::FullMatch(m_layout.files.front().name, modelFile);
        const bool hasOwnCode = !m_foreign.empty() && m_model.config.find("auto_map");
        const bool isInDoubt = !isBinding && (isStray || (!m_foreign.empty() && !m_missing.empty()));
        const Severity severity = hasOwnCode || isInDoubt ? Severity::Warning : Severity::Error;
        const std::string model = fmt::format("the {} model of {}", m_model.family->name, m_model.configFile.name());
        const std::string advice =
            "If the config is not this checkpoint's, correct it or name the right one with --model.";
        std::vector<Finding> findings;
        const auto add = [&](Severity level, const char* code, const std::vector<std::string>& names,
                             const std::string& what, const std::string& detail, const std::string& remedy) {
            if (!names.empty())
                findings.push_back({.severity = level,
                                    .code = code,
                                    .message = fmt::format("{} {}: {}", counted(std::ssize(names), "tensor"), what,
                                                           detail.empty() ? joinFirst(names, 3) : detail),
                                    .advice = remedy,
                                    .tensors = names});
        };
        if (holdsAllParameters())
            add(severity, "missing_tensor", m_missing, fmt::format("of {} cannot be found", model), "",
                "transformers would fill them with random values. " + advice);
        add(severity, "wrong_shape", m_misshapen, "cannot be loaded into " + model, m_firstMisfit, advice);
        add(severity, "surplus_tensor", m_surplus, "would be left out of " + model, "", advice);
        add(Severity::Warning, "untied_weights", m_untied, fmt::format("that {} ties has values of its own", model), "",
            "Set tie_word_embeddings to false in the config, as `merge` does in a folder.");
        if (!m_isQuantized)
            add(Severity::Note, "unknown_tensor", m_foreign, "cannot be found in " + model, "", "");
        return findings;
    }

private:
    void compare(const std::string& name, const Tensor* tensor, const Shape& shape) {
        m_kinds.insert(withoutNumbers(name));
        // Quantizers store a weight under names and shapes of their own.
        const bool isPacked =
            tensor && (!isFloating(tensor->weightType()) || tensor->shape == Shape{elementsOf(tensor->shape), 1});
        if (m_isQuantized && (isPacked || (!tensor && m_otherModules.contains(moduleOf(name)))))
            return;
        if (!tensor)
            return m_missing.push_back(name);
        if (tensor->shape == shape || (tensor->split && tensor->split->kind == SplitKind::Unknown))
            return;
        if (m_misshapen.empty())
            m_firstMisfit = fmt::format("{} has the shape {}, and the config gives {}", tensor->name,
                                        formatShape(tensor->shape), formatShape(shape));
        m_misshapen.push_back(tensor->name);
    }

    /// An adapter comes without its base model, and a reader has already said what else it could not find.
    bool holdsAllParameters() const {
        const auto isBareAdapter = [](const ModelMatch::Entry& entry) {
            return !entry.tensor && !entry.adapter.empty();
        };
        return m_layout.whole() && std::ranges::none_of(m_match.entries, isBareAdapter) &&
               std::ranges::count(m_layout.findings, finding::unreadWeights, &Finding::code) == 0;
    }

    const Layout& m_layout;
    const Model& m_model;
    const ModelMatch& m_match;
    bool m_isQuantized;
    std::unordered_set<std::string> m_otherModules;
    /// These are the model's names without the numbers of layers and experts.
    std::unordered_set<std::string> m_kinds;
    std::vector<std::string> m_missing, m_misshapen, m_surplus, m_foreign, m_untied;
    std::string m_firstMisfit;
};

} // namespace

ModelCheck checkAgainstModel(const Layout& layout, bool isBinding) {
    if (!layout.model)
        return {};
    const auto unexamined = [&](const std::string& reason) {
        return ModelCheck{.unexamined =
                              fmt::format("whether the tensors fit {}: {}", layout.model->configFile.name(), reason)};
    };
    if (!layout.model->spec)
        return unexamined(layout.model->whyUnknown);
    const auto isDeepSpeedExpert = [](const Tensor& t) { return t.name.find(".deepspeed_moe.") != std::string::npos; };
    if (std::ranges::any_of(layout.tensors, isDeepSpeedExpert))
        return unexamined("DeepSpeed's experts replace some of its modules");
    const std::optional<ModelMatch> match = matchModel(layout);
    if (!match)
        return unexamined(fmt::format("they do not have the names of a {} model", layout.model->family->name));
    return {Checker(layout, *match).findings(isBinding)};
}

} // namespace shardscope
