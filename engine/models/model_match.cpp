#include "engine/models/model_match.h"

#include "engine/models/parameter_names.h"

#include <re2/re2.h>

#include <functional>
#include <unordered_map>
#include <unordered_set>

namespace shardscope {
namespace {

using Spelling = std::function<std::string(const std::string&)>;

std::vector<Spelling> spellingsOf(const Model& model) {
    std::vector<Spelling> spellings{Renaming(), model.family->savedNameOf};
    spellings.insert(spellings.end(), model.family->olderNamesOf.begin(), model.family->olderNamesOf.end());
    // A model without a head, as GPT-2 is published, lacks the first part of each name.
    const std::string& first = model.spec->parameters.front().name;
    spellings.emplace_back([&model, root = first.substr(0, first.find('.') + 1)](const std::string& name) {
        return model.family->savedNameOf(name).substr(name.starts_with(root) ? root.size() : 0);
    });
    return spellings;
}

class Matcher {
public:
    explicit Matcher(const Layout& layout) : m_model(*layout.model) {
        for (const Tensor& tensor : layout.tensors) {
            if (tensor.kind == TensorKind::Nameless)
                continue;
            m_tensors.push_back(&tensor);
            add(tensor.name, tensor);
            for (const std::string& alias : tensor.aliases)
                add(alias, tensor);
        }
    }

    std::optional<ModelMatch> run() {
        if (!chooseSpelling())
            return std::nullopt;
        for (const ParameterSpec& spec : m_model.spec->parameters)
            m_match.entries.push_back(entryOf(spec));
        const RE2 recomputed(m_model.family->recomputed);
        const RE2 unused(m_model.family->unused);
        for (const Tensor* tensor : m_tensors)
            if (!m_taken.contains(tensor))
                (RE2::FullMatch(tensor->name, recomputed) ? m_match.recomputed
                 : RE2::FullMatch(tensor->name, unused)   ? m_match.unused
                                                          : m_match.unknown)
                    .push_back(tensor);
        return std::move(m_match);
    }

private:
    void add(const std::string& name, const Tensor& tensor) {
        BaseName base = baseNameOf(withoutWrappers(name));
        m_byName[std::move(base.name)].emplace(base.place, &tensor);
    }

    /// Each tensor votes for the spellings and prefixes that would make it one of the model's.
    bool chooseSpelling() {
        std::size_t best = 0;
        for (const Spelling& spelling : spellingsOf(m_model)) {
            std::vector<std::string> names;
            for (const ParameterSpec& spec : m_model.spec->parameters) {
                names.push_back(spelling(spec.name));
                std::ranges::transform(spec.aliases, std::back_inserter(names), spelling);
            }
            const std::unordered_set<std::string_view> known(names.begin(), names.end());
            std::map<std::string_view, std::size_t> votes;
            for (const auto& [text, tensors] : m_byName) {
                const std::string_view name = text;
                std::size_t at = 0;
                do {
                    if (known.contains(name.substr(at)))
                        ++votes[name.substr(0, at)];
                    at = name.find('.', at) + 1;
                } while (at > 0);
            }
            for (const auto& [prefix, count] : votes)
                if (count > best)
                    std::tie(best, m_spelling, m_match.prefix) = std::tuple(count, spelling, prefix);
        }
        return best > 0 && 2 * best >= std::min(m_byName.size(), m_model.spec->parameters.size());
    }

    /// Returns the model's own tensor of that name, and adds an adapter's to the entry.
    const Tensor* take(const std::string& name, ModelMatch::Entry& entry) {
        const auto found = m_byName.find(name);
        if (found == m_byName.end())
            return nullptr;
        const Tensor* own = nullptr;
        for (const auto& [place, tensor] : found->second) {
            if (place == 0 && own)
                continue;
            if (m_taken.insert(tensor).second && place > 0)
                entry.adapter.push_back(tensor);
            own = place == 0 ? tensor : own;
        }
        return own;
    }

    ModelMatch::Entry entryOf(const ParameterSpec& spec) {
        ModelMatch::Entry entry{&spec, m_match.prefix + m_spelling(spec.name)};
        entry.tensor = take(entry.name, entry);
        for (const std::string& alias : spec.aliases) {
            const Tensor* copy = take(m_match.prefix + m_spelling(alias), entry);
            if (!entry.tensor)
                entry.tensor = copy;
            else if (copy && copy != entry.tensor)
                entry.tiedCopies.push_back(copy);
        }
        // A config with far too many experts must not cost more than the checkpoint does.
        if (entry.tensor || spec.shape.size() != 3 || spec.shape.front() > m_expertsLeft)
            return entry;
        for (ExpertPart& part : m_model.family->expertsIn(entry.name, spec.shape)) {
            const Tensor* matrix = take(part.name, entry);
            m_expertsLeft -= matrix ? 0 : 1;
            entry.matrices.push_back({std::move(part), matrix});
        }
        if (std::ranges::none_of(entry.matrices, &ModelMatch::Matrix::tensor))
            entry.matrices.clear();
        return entry;
    }

    const Model& m_model;
    std::vector<const Tensor*> m_tensors;
    /// Each name in the base model leads to its own tensor, and an adapter's, by their places.
    std::unordered_map<std::string, std::multimap<int, const Tensor*>> m_byName;
    std::unordered_set<const Tensor*> m_taken;
    Spelling m_spelling;
    Index m_expertsLeft = 100'000;
    ModelMatch m_match;
};

} // namespace

std::vector<const Tensor*> ModelMatch::parametersInOrder() const {
    std::vector<const Tensor*> tensors;
    std::unordered_set<const Tensor*> listed;
    for (const Entry& entry : entries) {
        if (entry.tensor && !entry.spec->isBuffer && listed.insert(entry.tensor).second)
            tensors.push_back(entry.tensor);
        tensors.insert(tensors.end(), entry.adapter.begin(), entry.adapter.end());
    }
    return tensors;
}

std::optional<ModelMatch> matchModel(const Layout& layout) {
    return layout.model && layout.model->spec ? Matcher(layout).run() : std::nullopt;
}

} // namespace shardscope
