#include "engine/formats/several_models.h"

#include "engine/formats/trainers/full_state.h"
#include "engine/formats/trainers/trainer_folder.h"
#include "engine/formats/trainers/verl_step.h"
#include "engine/support/text.h"

#include <algorithm>

namespace shardscope {
namespace {

/// `--names` has a list "models" for a folder of several. Otherwise it is for the model that the path opens as.
OpenOptions optionsForModel(OpenOptions options, int number, bool isOpenedAs) {
    const Json names = options.names.empty() ? Json() : parseJson(options.names, "the names");
    if (const Json& models = names["models"]; models.isArray())
        options.names = number < std::ssize(models.array()) && !models.array()[number].isNull()
                            ? toText(models.array()[number])
                            : "";
    else if (!isOpenedAs)
        options.names.clear();
    if (!isOpenedAs) {
        options.model.clear();
        options.base.clear();
        options.rules.clear();
    }
    return options;
}

std::multiset<Shape> shapesOf(const Layout& layout, bool trainedOnly) {
    std::multiset<Shape> shapes;
    for (const Tensor& tensor : layout.tensors)
        if (trainedOnly ? tensor.group.has_value() : tensor.bestWeights() != nullptr)
            shapes.insert(tensor.shape);
    return shapes;
}

class SavedModelsReader {
public:
    SavedModelsReader(const Located& located, const OpenOptions& options, const ModelReader& read)
        : m_located(located), m_models(*located.models), m_options(options), m_read(read) {}

    Layout run() const {
        Layout layout = readModel(m_located, optionsForModel(m_options, m_located.modelNumber, true));
        if (m_located.isAlone || m_models.entries.size() == 1)
            return layout;
        for (int number = 1; number < std::ssize(m_models.entries); ++number)
            addOther(layout, number);
        layout.findings.push_back(
            {.severity = Severity::Note,
             .code = "several_models",
             .message = fmt::format("the folder holds {}, and this is the first: {}",
                                    counted(std::ssize(m_models.entries), "model"), joinFirst(m_models.entries)),
             .advice =
                 "`reshape`, `verify` and `diff` take all of them. To open or merge one, add its name to the path."});
        return layout;
    }

private:
    Located locateOther(int number) const { return locateSavedModel(*m_located.around, *m_located.trainer, number); }

    /// A plain run numbers its optimizers apart from its models, so with fewer of them the numbers prove nothing.
    bool mayTrainAnother(const Layout& model, int number) const {
        const std::string last = nameForModel("optimizer.bin", static_cast<int>(m_models.entries.size()) - 1);
        if (m_models.format != plainFormat || m_located.around->has(last) || model.state.groups.empty())
            return false;
        const std::multiset<Shape> trained = shapesOf(model, true);
        for (int other = 0; other < std::ssize(m_models.entries); ++other)
            if (other != number && m_located.around->has(m_models.entries[other]) &&
                std::ranges::includes(shapesOf(m_read(locateOther(other), {}), false), trained))
                return true;
        return false;
    }

    Layout readModel(Located located, const OpenOptions& options) const {
        const int number = located.modelNumber;
        const Location entry = located.around->folder / m_models.entries[number];
        if (located.isAlone) {
            located.trainer.reset();
            located.around.reset();
        }
        Layout layout = m_read(located, options);
        if (options.names.empty() && mayTrainAnother(layout, number)) {
            const std::string optimizer = nameForModel("optimizer.bin", number);
            located.listing.files.erase(optimizer);
            layout = m_read(located, options);
            layout.findings.push_back(
                {.severity = Severity::Warning,
                 .code = "unassigned_optimizer",
                 .message = fmt::format("{} fits several of the models, so it is not read", optimizer),
                 .advice = "If it trains the model of its own number, give that model's parameters with --names."});
            if (!located.trainer)
                layout.findings.back().code = finding::unreadState;
            else if (number == 0)
                layout.companions.push_back({optimizer, entry.parent() / optimizer});
        }
        layout.entry = entry;
        // What lies around the models belongs to the folder as a whole.
        if (number > 0 || located.isAlone)
            std::erase_if(layout.companions, [&](const Companion& companion) {
                return !companion.location.isWithin(entry) &&
                       !(layout.trainer && companion.name == schedulerFileName(*layout.trainer));
            });
        return layout;
    }

    /// The first model's config is taken for another only if both have the same tensors.
    Layout readOther(const Layout& first, int number) const {
        OpenOptions options = optionsForModel(m_options, number, false);
        Layout other = readModel(locateOther(number), options);
        if (!m_options.model.empty() && shapesOf(other, false) == shapesOf(first, false)) {
            options.model = m_options.model;
            other = readModel(locateOther(number), options);
        }
        std::erase_if(other.findings, [](const Finding& found) { return found.code == finding::newerCheckpoint; });
        return other;
    }

    void addOther(Layout& first, int number) const {
        const std::string& entry = m_models.entries[number];
        std::set<std::string> own{entry};
        try {
            const Layout& other =
                *first.otherModels.emplace_back(std::make_shared<const Layout>(readOther(first, number)));
            for (Finding finding : other.findings) {
                finding.message = aboutModel(other, finding.message);
                finding.file =
                    other.folder == other.entry && !finding.file.empty() ? entry + '/' + finding.file : finding.file;
                finding.tensors.clear();
                if (finding.severity == Severity::Error)
                    first.findings.insert(
                        std::ranges::find_if(first.findings,
                                             [](const Finding& known) { return known.severity != Severity::Error; }),
                        std::move(finding));
            }
            for (const File& file : other.files)
                own.insert(file.name.substr(0, file.name.find('/')));
            for (const Companion& companion : other.companions)
                if (!companion.location.isWithin(other.entry))
                    own.insert(companion.name);
        } catch (const Error& error) {
            if (error.kind() != Error::Kind::Finding)
                throw;
            first.findings.insert(first.findings.begin(),
                                  {.code = "missing_model",
                                   .message = error.what(),
                                   .advice = "Restore it, or use an earlier checkpoint. The other models still convert "
                                             "one by one.",
                                   .file = entry});
        }
        std::erase_if(first.companions, [&](const Companion& companion) {
            return own.contains(companion.name) && !companion.location.isWithin(first.entry);
        });
    }

    const Located& m_located;
    const SavedModels& m_models;
    const OpenOptions& m_options;
    const ModelReader& m_read;
};

} // namespace

Layout readSavedModels(const Located& located, const OpenOptions& options, const ModelReader& read) {
    return SavedModelsReader(located, options, read).run();
}

bool holdsOtherModels(const Layout& source, std::string_view format) {
    if (!isOfHuggingFace(source))
        return writesVerlStep(source, format);
    return format == "deepspeed" || format == "dcp" || isFullState(format);
}

std::string aboutModel(const Layout& model, const std::string& message) {
    return fmt::format("{}: {}", model.entry.name(), message);
}

} // namespace shardscope
