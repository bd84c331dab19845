// The training loop gets its model and its tokenizer from transformers.

#include "app/python/bindings.h"
#include "app/python/script_engine.h"
#include "app/worker/rank.h"
#include "app/worker/text_data.h"
#include "engine/runs/config/config_reader.h"
#include "engine/support/text.h"

namespace shardscope::training {
namespace {

/// The loop runs without Python's lock, so that autograd and the saving thread never wait for it.
template <class Call>
auto inPython(Call call) {
    const pybind11::gil_scoped_acquire lock;
    try {
        return call();
    } catch (pybind11::error_already_set& error) {
        const std::string message = pybind11::str(error.value());
        if (error.matches(pybind11::module_::import("shardscope").attr("Error")))
            refuse("{}", message);
        const std::string type = pybind11::str(error.type().attr("__name__"));
        error.discard_as_unraisable("the model");
        fail("{}: {}", type, message);
    }
}

class TransformersModel final : public TrainedModel, public Tokenizer {
public:
    /// The object is never let go, because the process ends with the run.
    TransformersModel(pybind11::handle pretrained, at::Device device, Index sampleTokens)
        : m_pretrained(pretrained), m_device(device), m_sampleTokens(sampleTokens) {}

    std::unique_ptr<Engine> makeEngine(const RunConfig& config, const Cluster& cluster, bool) override {
        auto engine =
            std::make_unique<Engine>(inPython([&] { return partsFrom(m_pretrained.attr("parts")); }), config, cluster);
        call<void>("attach", engine.get());
        return engine;
    }

    void setTraining(bool training) override { call<void>("set_training", training); }

    at::Tensor loss(const Batch& batch) override {
        const at::Tensor tokens = idsOn(m_device, batch.tokens, batch.rows);
        return call<at::Tensor>("loss", tokens,
                                batch.labels.empty() ? tokens : idsOn(m_device, batch.labels, batch.rows),
                                std::max<Index>(1, batch.learnt()));
    }

    std::optional<std::string> sample(const Batch& batch) override {
        if (m_sampleTokens == 0)
            return std::nullopt;
        // The prompt is all that comes before the first reply, or else the start of the text.
        constexpr Index startOfText = 16;
        const Index given =
            std::ranges::find_if(batch.labels, [](Index id) { return id != Batch::ignored; }) - batch.labels.begin();
        const Index length = given > 1 ? given : std::min(startOfText, batch.length() / 2);
        return call<std::optional<std::string>>(
            "sample", idsOn(m_device, {batch.tokens.begin(), batch.tokens.begin() + length}, 1), m_sampleTokens);
    }

    std::vector<Index> encode(const std::string& text, bool first) const override {
        return call<std::vector<Index>>("encode_text", text, first);
    }

    Batch encode(const Example& example) const override {
        auto [tokens, labels] =
            call<std::pair<std::vector<Index>, std::vector<Index>>>("encode_example", toText(toJson(example)));
        return {1, std::move(tokens), std::move(labels)};
    }

private:
    template <class Result, class... Arguments>
    Result call(const char* method, const Arguments&... arguments) const {
        return inPython([&] { return m_pretrained.attr(method)(arguments...).template cast<Result>(); });
    }

    pybind11::handle m_pretrained;
    at::Device m_device;
    Index m_sampleTokens;
};

Workload transformersWorkload(pybind11::handle load, const RunFolder& folder, RunConfig& config, const Attempt& attempt,
                              const Cluster& cluster, RankReporter& reporter) {
    reporter.enter("load", attempt.resumeStep);
    const Json asked = Json::Object{{"source", config.model.pretrained.string()},
                                    {"overrides", config.model.overrides},
                                    {"device", cluster.device().str()},
                                    {"precision", nameOf(config.precision)},
                                    {"checkpointing", config.activationCheckpointing},
                                    {"resume", folder.checkpointToLoad(attempt).string()}};
    const auto model = inPython([&] {
        const pybind11::handle pretrained = load(toText(asked)).release();
        // By now a model from the Hub is a folder too, and the config's patterns can be checked.
        Json document = attempt.config;
        Json& keys = document.set("model", document["model"].isObject() ? document["model"] : Json(Json::Object()));
        keys.set("pretrained", pretrained.attr("folder").cast<std::string>());
        keys.set("implementation", "transformers");
        const CheckedConfig checked =
            checkConfig(document, attempt.ranks, attempt.device, specsOf(partsFrom(pretrained.attr("parts"))));
        refuseErrors(checked.findings);
        config = checked.config;
        config.activationCheckpointing = false;
        config.model.vocabulary = pretrained.attr("vocabulary").cast<Index>();
        config.model.huggingFace = parseJson(pretrained.attr("config").cast<std::string>(), "the model's config");
        return std::make_shared<TransformersModel>(pretrained, cluster.device(), config.data.sampleTokens);
    });
    return {model, openTextData(config, *model, folder.path() / "attempts", cluster.world(), reporter)};
}

} // namespace

void fineTune(const std::string& folder, const pybind11::function& load) {
    const pybind11::gil_scoped_release unlocked;
    const RunFolder run(folder);
    runRank(run, std::bind_front(transformersWorkload, pybind11::handle(load), run));
}

} // namespace shardscope::training
