#include "engine/formats/base_model.h"

#include "engine/edits/borrowing.h"
#include "engine/edits/tensor_list.h"
#include "engine/formats/common/adapter_names.h"
#include "engine/formats/common/model_files.h"
#include "engine/formats/common/quantization.h"
#include "engine/formats/deepspeed/deepspeed.h"
#include "engine/formats/quantized/dequantized.h"
#include "engine/layout/layout_index.h"
#include "engine/layout/tensor_reader.h"
#include "engine/models/model.h"
#include "engine/models/model_check.h"
#include "engine/models/model_form.h"
#include "engine/models/model_order.h"
#include "engine/models/parameter_names.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <cmath>
#include <unordered_set>

namespace shardscope {
namespace {

std::string withoutLayerNumbers(std::string name) {
    static const RE2 number(R"(\.\d+\b)");
    RE2::GlobalReplace(&name, number, ".");
    return name;
}

std::string parentModuleOf(const std::string& name) {
    const std::size_t dot = name.rfind('.');
    return name.substr(0, dot == std::string::npos ? 0 : dot);
}

std::vector<std::string> allNamesOf(const Tensor& tensor) {
    std::vector names{tensor.name};
    names.insert(names.end(), tensor.aliases.begin(), tensor.aliases.end());
    return names;
}

/// An adapter's tensor gives the weight of its module, and a trained copy the tensor that it replaces.
std::string plainNameOf(const std::string& name) {
    const std::optional<AdapterPart> part = adapterPartOf(name);
    return part && part->kind != "modules_to_save" ? part->module + ".weight"
                                                   : withoutAdapterWrappers(savedAdapterName(name));
}

/// Where the base model lies within the run's model.
struct Nesting {
    /// The first prefix is what the names have, and the second what is left of it without wrappers.
    std::string ownPrefix;
    std::string prefix;
    Index matches = 0;
};

const deepspeed::Details* deepSpeedDetailsOf(const Layout& layout) {
    return dynamic_cast<const deepspeed::Details*>(layout.details.get());
}

/// Names the weights that DeepSpeed's files show to be left out.
std::vector<std::string> gapsOf(const Layout& layout) {
    const deepspeed::Details* details = deepSpeedDetailsOf(layout);
    std::vector<std::string> gaps =
        details && details->exclusion ? details->exclusion->tensors : std::vector<std::string>();
    for (std::string& gap : gaps)
        gap += gap.ends_with(".weight") ? "" : ".weight";
    return gaps;
}

/// Each of the run's names votes for the prefixes that would make it one of the base's.
Nesting nestingOf(const std::vector<std::string>& names, const Layout& base) {
    const TensorsByName known(base);
    std::map<std::string, Nesting> candidates;
    for (const std::string& each : names) {
        const std::string own = plainNameOf(each);
        const std::string name = withoutWrappers(own);
        std::size_t at = 0;
        do {
            if (const std::string rest = name.substr(at); known.find(rest)) {
                const std::string prefix = name.substr(0, at);
                Nesting& nesting = candidates.try_emplace(prefix, Nesting{prefix, prefix}).first->second;
                nesting.ownPrefix = own.ends_with(rest) ? own.substr(0, own.size() - rest.size()) : nesting.ownPrefix;
                ++nesting.matches;
            }
            at = name.find('.', at) + 1;
        } while (at > 0);
    }
    Nesting best;
    for (const auto& [prefix, nesting] : candidates)
        best = nesting.matches > best.matches ? nesting : best;
    return best;
}

/// `save_pretrained` leaves out a tied head, and only a known family has restored its name.
Layout withTiedHead(Layout base) {
    const auto embeddings = std::ranges::find(base.tensors, "model.embed_tokens.weight", &Tensor::name);
    if (base.model && !base.model->spec && base.model->config["tie_word_embeddings"] == Json(true) &&
        embeddings != base.tensors.end() && !base.find("lm_head.weight"))
        embeddings->aliases.emplace_back("lm_head.weight");
    return base;
}

class BaseJoiner {
public:
    BaseJoiner(Layout& layout, const Layout& base, Nesting nesting)
        : m_layout(layout), m_base(base), m_nesting(std::move(nesting)),
          m_values(dequantized(base, KeptScales::All).value_or(base)), m_valuesByName(m_values) {
        for (const Tensor& tensor : base.tensors)
            for (const std::string& name : allNamesOf(tensor))
                for (std::string path = name; !path.empty() && m_paths.insert(path).second; path = parentModuleOf(path))
                    m_kinds.insert(withoutLayerNumbers(path));
    }

    void run() {
        dropScalesWithoutCodes();
        const std::optional<Layout> values = dequantized(m_layout, KeptScales::All);
        for (std::size_t index = 0; index < m_layout.tensors.size(); ++index)
            for (const std::string& name : allNamesOf(m_layout.tensors[index]))
                noteTensor(name, (values ? *values : m_layout).tensors[index], index);
        noteModules();
        requireTargetsAdapted();
        compareFrozenValues();
        supplyTensors();
        closeGaps();
        for (const Finding& finding : checkAgainstModel(m_layout, false).findings)
            if (finding.severity == Severity::Error && !m_isResized)
                misfit("with it, " + finding.message);
    }

private:
    [[noreturn]] void misfit(const std::string& reason) const {
        refuse("the base {} does not fit: {}", m_base.location().string(), reason);
    }

    /// Returns nothing for what lies outside the base model, such as a wrapper's own tensors.
    std::optional<std::string> pathInBase(const std::string& own) const {
        const std::string name = withoutWrappers(own);
        return name.starts_with(m_nesting.prefix) ? std::optional(name.substr(m_nesting.prefix.size())) : std::nullopt;
    }

    /// A run may add a head, but a layer that is like the base's others must be there too.
    void requireLayer(const std::string& path) const {
        if (!m_paths.contains(path) && m_kinds.contains(withoutLayerNumbers(path)))
            misfit("it has no " + path);
    }

    /// DeepSpeed leaves out the frozen weights of bitsandbytes, but not their scales.
    void dropScalesWithoutCodes() {
        std::vector<std::size_t> kept;
        const TensorsByName tensors(m_layout);
        for (std::size_t index = 0; index < m_layout.tensors.size(); ++index) {
            const Tensor& tensor = m_layout.tensors[index];
            if (const std::string codes = codesDescribedBy(tensor.name); codes.empty() || tensors.find(codes))
                kept.push_back(index);
            else
                for (const Content& content : tensor.contents)
                    markRedundant(m_layout, content);
        }
        keepTensors(m_layout, kept);
    }

    void noteTensor(const std::string& name, const Tensor& tensor, std::size_t index) {
        const std::optional<std::string> path = pathInBase(plainNameOf(name));
        if (!path || tensor.kind == TensorKind::Nameless)
            return;
        requireLayer(*path);
        const Tensor* theirs = m_valuesByName.find(*path);
        const std::optional<AdapterPart> part = adapterPartOf(name);
        if (part)
            m_wrappers.emplace(pathInBase(part->module).value_or(""), part->wrapper);
        else if (tensor.bestWeights())
            m_held.emplace(*path, index);
        if (part && part->kind != "modules_to_save")
            return theirs ? checkAdapter(tensor, part->kind, *theirs) : misfit("it has no " + *path);
        if (theirs && theirs->shape != tensor.shape && !isResizedVocabulary(*path, tensor, *theirs))
            misfit(fmt::format("its {} has the shape {}, and the checkpoint's has {}", *path,
                               formatShape(theirs->shape), formatShape(tensor.shape)));
    }

    /// A run that adds tokens saves its embeddings, and then the base's size does not matter.
    bool isResizedVocabulary(const std::string& path, const Tensor& ours, const Tensor& theirs) {
        static const RE2 vocabulary(R"((.*\.)?(embed_tokens|embed_in|embed_out|lm_head|wte|word_embeddings)\.weight)");
        const bool isResized = RE2::FullMatch(path, vocabulary) && ours.shape.size() == 2 && theirs.shape.size() == 2 &&
                               ours.shape[1] == theirs.shape[1];
        m_isResized |= isResized;
        return isResized;
    }

    void checkAdapter(const Tensor& tensor, const std::string& kind, const Tensor& weight) const {
        if (tensor.shape.size() != 2 || weight.shape.size() != 2 || !kind.starts_with("lora_") ||
            (isQuantized(m_base) && !isFloating(weight.weightType())))
            return;
        const bool isInput = kind.ends_with('A');
        // An embedding, and GPT-2's Conv1D, has its inputs along the first axis.
        static const RE2 conv1d(R"(\.(c_attn|c_proj|c_fc|q_attn)\.weight$)");
        const Index size = tensor.shape[isInput ? 1 : 0];
        const bool isTransposed = kind.starts_with("lora_embedding");
        if (size != weight.shape[isInput != isTransposed ? 1 : 0] &&
            !(RE2::PartialMatch(weight.name, conv1d) && size == weight.shape[isInput ? 0 : 1]))
            misfit(fmt::format("its {} has the shape {}, and {} has {}", weight.name, formatShape(weight.shape),
                               tensor.name, formatShape(tensor.shape)));
    }

    /// DeepSpeed lists all modules of the run, also those of which it saved nothing.
    void noteModules() {
        const auto* details = deepSpeedDetailsOf(m_layout);
        const py::Value modules = details ? details->moduleAttributes.value_or(py::Value())["_metadata"] : py::Value();
        if (!modules.isMapping())
            return;
        for (const auto& [module, version] : modules.items()) {
            if (const std::optional<std::string> path =
                    module.isString() ? pathInBase(module.string()) : std::nullopt) {
                requireLayer(*path);
                m_modules.insert(*path);
                m_moduleKinds.insert(withoutLayerNumbers(*path));
            }
        }
    }

    /// Unless its config chooses layers, an adapter is in every layer of the model that it was trained on.
    void requireTargetsAdapted() const {
        const ModelFiles files = modelFilesOf(m_layout);
        const auto file = files.find("adapter_config.json");
        const Json config = file == files.end() ? Json() : file->second.readJson();
        if (!config["target_modules"].isArray() || config["layers_to_transform"].isInteger() ||
            config["layers_to_transform"].isArray() || !config["exclude_modules"].isNull() || !m_layout.whole())
            return;
        std::unordered_set<std::string> adapted;
        for (const auto& [module, wrapper] : m_wrappers)
            adapted.insert(withoutLayerNumbers(module));
        for (const Tensor& tensor : m_base.tensors) {
            const std::string module = parentModuleOf(tensor.name);
            const auto isTarget = [&](const Json& name) {
                return name.isString() && module.ends_with('.' + name.string());
            };
            if (!m_wrappers.contains(module) && adapted.contains(withoutLayerNumbers(module)) &&
                std::ranges::any_of(config["target_modules"].array(), isTarget))
                misfit(fmt::format("it has {}, for which the adapter has nothing", module));
        }
    }

    /// A run with another head lacks some of the base's modules, but it cannot lack one of its layers.
    bool isInRun(const std::string& name) const {
        for (std::string path = parentModuleOf(name); !m_modules.empty() && !path.empty();
             path = parentModuleOf(path)) {
            if (m_modules.contains(path))
                return true;
            if (m_moduleKinds.contains(withoutLayerNumbers(path)))
                misfit(fmt::format("it has {}, which the run's model did not have", path));
        }
        return m_modules.empty() || parentModuleOf(name).empty();
    }

    /// Frozen weights that were saved all the same show whether this is the model that the run started from.
    void compareFrozenValues() const {
        constexpr Index mostTensors = 8;
        constexpr Index valuesOfEach = 256;
        SourceFiles ourFiles(m_layout);
        SourceFiles theirFiles(m_base);
        const TensorsByName stored(m_base);
        Index compared = 0;
        for (const auto& [path, index] : m_held) {
            const Tensor& ours = m_layout.tensors[index];
            const Tensor* theirs = stored.find(path);
            const auto isPlain = [](const Tensor& t) {
                return isFloating(t.weightType()) && bitsOf(t.weightType()) > 8;
            };
            if (ours.kind != TensorKind::Frozen || !theirs || !theirs->bestWeights() || !isPlain(ours) ||
                !isPlain(*theirs) || ours.shape.size() != 2 || theirs->shape.size() != 2 || ours.shape[1] == 1 ||
                ours.shape[1] != theirs->shape[1] || !m_layout.whole() || ++compared > mostTensors)
                continue;
            const Range range{0, std::min({valuesOfEach, elementsOf(ours.shape), elementsOf(theirs->shape)})};
            std::vector<float> saved(range.size());
            std::vector<float> given(range.size());
            TensorReader(ourFiles).read({ours, *ours.bestWeights()}, range, saved.data());
            TensorReader(theirFiles).read({*theirs, *theirs->bestWeights()}, range, given.data());
            // Either may have been rounded to 16 bits.
            const auto differ = [](float a, float b) { return std::abs(a - b) > 0x1p-7F * std::abs(b) + 0x1p-24F; };
            if (!std::ranges::equal(saved, given, std::not_fn(differ)))
                misfit(fmt::format("its {} has other values than the checkpoint's frozen copy", path));
        }
    }

    std::string ownNameOf(std::string name) const {
        for (std::string path = parentModuleOf(name); !path.empty(); path = parentModuleOf(path))
            if (const auto wrapper = m_wrappers.find(path); wrapper != m_wrappers.end())
                name.insert(path.size(), wrapper->second);
        return m_nesting.ownPrefix + name;
    }

    void supplyTensors() {
        const auto trained = std::ranges::find(m_layout.tensors, TensorKind::Trainable, &Tensor::kind);
        const std::optional<DType> precision = trained == m_layout.tensors.end() || isQuantized(m_base)
                                                   ? std::nullopt
                                                   : std::optional(trained->weightType());
        const std::size_t before = m_layout.tensors.size();
        for (const Tensor& theirs : borrowTensors(m_layout, m_base, baseFilePrefix)) {
            std::vector<std::string> names;
            std::optional<std::size_t> tied;
            for (const std::string& name : allNamesOf(theirs)) {
                if (const auto held = m_held.find(name); held == m_held.end() && isInRun(name))
                    names.push_back(ownNameOf(name));
                else if (held != m_held.end() && m_layout.tensors[held->second].kind == TensorKind::Frozen)
                    tied = held->second;
            }
            const std::string codes = codesDescribedBy(theirs.name);
            if (names.empty() || theirs.kind == TensorKind::Nameless || !theirs.bestWeights() || m_held.contains(codes))
                continue;
            // Of a frozen, tied weight, DeepSpeed leaves out only the first name.
            if (tied) {
                std::ranges::copy(allNamesOf(m_layout.tensors[*tied]), std::back_inserter(names));
            } else {
                m_layout.tensors.push_back(frozenWeightsOf(theirs));
                if (Tensor& added = m_layout.tensors.back();
                    added.kind == TensorKind::Frozen && isFloating(added.weightType()))
                    added.precision = precision;
            }
            Tensor& tensor = m_layout.tensors[tied.value_or(m_layout.tensors.size() - 1)];
            tensor.name = names.front();
            tensor.aliases.assign(names.begin() + 1, names.end());
        }
        m_layout.findings.push_back(
            {.severity = Severity::Note,
             .code = "base_model",
             .message = fmt::format("{} supplies {}", m_base.location().string(),
                                    counted(static_cast<Index>(m_layout.tensors.size() - before), "frozen tensor"))});
    }

    /// What the reader reported as lacking is there now.
    void closeGaps() {
        const auto* details = deepSpeedDetailsOf(m_layout);
        if (!details)
            return;
        const TensorsByName tensors(m_layout);
        const auto isSupplied = [&](const std::string& name) {
            const Tensor* tensor = tensors.find(name);
            return tensor && tensor->kind == TensorKind::Frozen;
        };
        const auto isGap = [](const Finding& finding) { return finding.code == finding::unreadWeights; };
        reportUnsupplied();
        std::erase_if(m_layout.findings, [&](const Finding& finding) {
            return isGap(finding) && ((details->exclusion && finding.message == details->exclusion->message) ||
                                      (!finding.tensors.empty() && std::ranges::all_of(finding.tensors, isSupplied)));
        });
        auto complete = std::make_shared<deepspeed::Details>(*details);
        complete->lacksFrozen = details->lacksFrozen && std::ranges::any_of(m_layout.findings, isGap);
        complete->exclusion.reset();
        m_layout.details = std::move(complete);
    }

    /// A frozen module that the run added to the base is in neither of them.
    void reportUnsupplied() const {
        std::vector<std::string> modules;
        for (const std::string& gap : gapsOf(m_layout)) {
            // PEFT gives every module a container for each kind of adapter, and most stay empty.
            const std::optional<AdapterPart> part = adapterPartOf(gap);
            const std::optional<std::string> path = pathInBase(plainNameOf(gap));
            if (part ? !part->adapter.empty() : !path || !m_paths.contains(parentModuleOf(*path)))
                modules.push_back(parentModuleOf(gap));
        }
        if (!modules.empty())
            m_layout.findings.push_back(
                {.severity = Severity::Warning,
                 .code = std::string(finding::unreadWeights),
                 .message =
                     fmt::format("the frozen parameters of {}, which are neither in this checkpoint nor in the base",
                                 joinFirst(modules, 3))});
    }

    Layout& m_layout;
    const Layout& m_base;
    const Nesting m_nesting;
    /// This is the base with the shapes that its quantized weights stand for.
    const Layout m_values;
    const TensorsByName m_valuesByName;
    /// These are the base's tensors and modules, and the same without the numbers of layers.
    std::unordered_set<std::string> m_paths, m_kinds;
    /// These are the run's modules under the base's names, if the checkpoint lists them.
    std::unordered_set<std::string> m_modules, m_moduleKinds;
    /// The checkpoint has these tensors of the base itself, at these positions.
    std::map<std::string, std::size_t> m_held;
    std::map<std::string, std::string_view> m_wrappers;
    bool m_isResized = false;
};

} // namespace

Tensor frozenWeightsOf(const Tensor& tensor) {
    Content weights = *tensor.bestWeights();
    weights.role = role::weight;
    const bool isBuffer = tensor.kind == TensorKind::Buffer || !codesDescribedBy(tensor.name).empty();
    return {.name = tensor.name,
            .kind = isBuffer ? TensorKind::Buffer : TensorKind::Frozen,
            .shape = tensor.shape,
            .contents = {std::move(weights)}};
}

void addBase(Layout& layout, const Layout& base) {
    for (const Finding& finding : base.findings)
        if (finding.severity == Severity::Error || finding.code == finding::unreadWeights ||
            finding.code == finding::missingRule)
            refuse("the base {} is not a whole model: {}", base.location().string(), finding.message);
    for (const Tensor& tensor : base.tensors)
        if (adapterPartOf(tensor.name))
            refuse("--base takes the model that the adapter was trained on, and {} holds an adapter itself",
                   base.location().string());
    if (layout.tensors.empty())
        return;
    if (!layout.model) {
        layout.model = base.model;
        nameOptimizerState(layout);
    }
    // A run has the names that transformers has in memory, and a model's folder those that it saves.
    const Layout inMemory = isSavedModel(base) ? withTiedHead(inMemoryForm(base)) : base;
    std::vector<std::string> names = gapsOf(layout);
    for (const Tensor& tensor : layout.tensors)
        if (tensor.kind != TensorKind::Nameless && tensor.kind != TensorKind::Buffer)
            names.push_back(tensor.name);
    Nesting asSaved = nestingOf(names, base);
    Nesting asInMemory = nestingOf(names, inMemory);
    if (const Index matches = std::max(asSaved.matches, asInMemory.matches);
        matches == 0 || 2 * matches < std::ssize(names))
        refuse("the base {} does not fit: it has only {} of the run's {}: {}", base.location().string(), matches,
               counted(std::ssize(names), "tensor"), joinFirst(names, 2));
    if (asSaved.matches > asInMemory.matches)
        BaseJoiner(layout, base, std::move(asSaved)).run();
    else
        BaseJoiner(layout, inMemory, std::move(asInMemory)).run();
}

} // namespace shardscope
