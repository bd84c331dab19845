#pragma once

// A RunConfig has every default and "auto" filled in. docs/runs.md gives the keys; config_reader.h reads them.

#include "engine/support/file.h"
#include "engine/support/finding.h"
#include "engine/support/topology.h"

#include <algorithm>

namespace shardscope {

/// An external model is built by transformers or by a script.
SHARDSCOPE_ENUM(ModelFamily, Gpt2, Llama, External);
SHARDSCOPE_ENUM(Activation, GeluTanh, Gelu, Relu, Silu);

/// `rope_scaling` of the type "llama3".
struct RopeScaling {
    double factor = 1;
    double lowFrequencyFactor = 1;
    double highFrequencyFactor = 4;
    Index originalPositions = 8192;
    bool operator==(const RopeScaling&) const = default;
};

struct ModelConfig {
    ModelFamily family = ModelFamily::Gpt2;
    /// Training starts from the weights in this Hugging Face folder, or from scratch if it is empty. A relative path
    /// is a name on the Hub.
    fs::path pretrained;
    Index layers = 0;
    Index width = 0;
    Index heads = 0;
    Index keyValueHeads = 0;
    Index headWidth = 0;
    Index mlpWidth = 0;
    Index positions = 0;
    Index vocabulary = 0;
    Activation activation = Activation::GeluTanh;
    bool tiedEmbeddings = true;
    /// These apply to Llama only, as GPT-2 always has biases.
    bool attentionBias = false;
    bool mlpBias = false;
    double normEpsilon = 1e-5;
    double ropeTheta = 10000;
    std::optional<RopeScaling> ropeScaling;
    double initializerRange = 0.02;
    double embeddingDropout = 0;
    double attentionDropout = 0;
    double residualDropout = 0;
    /// A checkpoint carries this as its config.json.
    Json huggingFace;
    /// In Llama, this row of the embedding starts at zero, and looking it up gives it no gradient.
    std::optional<Index> paddingToken;
    /// transformers applies these keys to the config of an external model.
    Json overrides;
};

/// With experts, the MLP of every `layerInterval`th block (the last of each interval) is a mixture.
struct MoeConfig {
    /// A dense model has 0.
    int experts = 0;
    int topK = 1;
    /// This divides both the ranks and the experts.
    int epSize = 1;
    int layerInterval = 1;
    double lossCoefficient = 0.01;
    Index maxGroupSize = 178'956'971;
    /// With this, the optimizer upcasts, steps and frees one group at a time.
    bool stepByGroup = true;

    bool inLayer(Index layer) const { return experts > 0 && (layer + 1) % layerInterval == 0; }
};

/// Paths are absolute. `.bin` and `.npy` files hold token ids; anything else is text, which a built-in model
/// reads as bytes.
struct DataConfig {
    fs::path train;
    /// If empty, the last twentieth of `train` is held out.
    fs::path validation;
    Index sequenceLength = 0;
    /// The little-endian ids in a `.bin` file have this width. 1 also says that a text file's bytes are meant as ids.
    int tokenBytes = 2;
    /// The interval counts steps. With 0, only the last step is validated.
    Index validationInterval = 0;
    Index validationSequences = 64;
    /// A model with a tokenizer writes samples of this length whenever it is validated.
    Index sampleTokens = 40;
};

/// Sizes count sequences: total = micro x accumulation x ranks.
struct BatchConfig {
    Index total = 1;
    Index micro = 1;
    Index accumulation = 1;
};

SHARDSCOPE_ENUM(OptimizerKind, Adam, AdamW, Lamb, OneBitAdam, OneBitLamb, ZeroOneAdam);
SHARDSCOPE_ENUM(CommBackend, Mpi, Nccl);

/// Shell-style patterns for parameter names, such as "*.bias".
struct NamePatterns {
    std::vector<std::string> patterns;
    bool matches(const std::string& name) const;
};

/// A parameter is in the first group that matches it. Those that none matches form one more group, which comes first.
struct GroupConfig {
    NamePatterns parameters;
    std::optional<double> learningRate;
    std::optional<double> weightDecay;
    bool nonFreeze = false;
};

/// Elements whose compressed momentum is forced to zero: [begin, end) along the first axis and along the last.
struct MaskConfig {
    NamePatterns parameters;
    std::optional<std::pair<Index, Index>> rows;
    std::optional<std::pair<Index, Index>> columns;
};

struct OptimizerConfig {
    /// Adam adds weight decay to the gradient. DeepSpeed's "Adam" is AdamW unless `adam_w_mode` is false.
    OptimizerKind kind = OptimizerKind::AdamW;
    double learningRate = 1e-3;
    double beta1 = 0.9;
    double beta2 = 0.999;
    double epsilon = 1e-8;
    double weightDecay = 0;
    /// The 1-bit optimizers never correct the bias.
    bool biasCorrection = true;
    // Both kinds of LAMB use these.
    double maxCoeff = 10;
    double minCoeff = 0.01;
    // 1-bit Adam and 1-bit LAMB use this.
    Index freezeStep = 100'000;
    // Only 1-bit LAMB uses these.
    double coeffBeta = 0.9;
    double factorMax = 4;
    double factorMin = 0.5;
    double factorThreshold = 0.1;
    // Only 0/1 Adam uses these.
    Index varFreezeStep = 100'000;
    Index varUpdateScaler = 16;
    Index localStepScaler = 32'678;
    Index localStepClipper = 16;

    std::vector<GroupConfig> groups;
    std::vector<MaskConfig> masks;
    /// This masks the elements with sqrt(v) <= eps when the variance freezes.
    bool autoMask = true;

    /// Counts `groups` from 1. A parameter that none of them matches is in group 0.
    std::size_t groupOf(const std::string& parameter) const;
    bool compresses() const { return kind >= OptimizerKind::OneBitAdam; }
    /// These tell when a 1-bit optimizer's variance freezes, and the key that says so.
    Index frozenFrom() const { return kind == OptimizerKind::ZeroOneAdam ? varFreezeStep : freezeStep; }
    const char* freezeKey() const { return kind == OptimizerKind::ZeroOneAdam ? "var_freeze_step" : "freeze_step"; }
};

SHARDSCOPE_ENUM(SchedulerKind, Constant, WarmupLr, WarmupDecayLr, WarmupCosineLr);

/// DeepSpeed's schedulers, with their parameters' names.
struct SchedulerConfig {
    SchedulerKind kind = SchedulerKind::Constant;
    Index warmupNumSteps = 1000;
    Index totalNumSteps = 0;
    /// Without this, the warm-up is logarithmic.
    bool linearWarmup = false;
    // WarmupLR and WarmupDecayLR use these. Without a maximum, each group rises to its own learning rate.
    double warmupMinLr = 0;
    std::optional<double> warmupMaxLr;
    // WarmupCosineLR uses these.
    double warmupMinRatio = 0;
    double cosMinRatio = 1e-4;

    /// Returns the number of steps in which the learning rate rises.
    Index risingSteps() const {
        const bool flat = kind == SchedulerKind::WarmupCosineLr ? warmupMinRatio == 1 : warmupMaxLr == warmupMinLr;
        return kind == SchedulerKind::Constant || flat ? 0 : warmupNumSteps;
    }
};

/// Returns a fifth of the run, but never a step within the learning rate's warm-up.
constexpr Index usualFreezeStep(Index steps, Index warmupSteps) {
    return std::max<Index>({2, steps / 5, warmupSteps});
}

SHARDSCOPE_ENUM(Precision, Fp32, Bf16, Fp16);

constexpr int bytesOf(Precision precision) {
    return precision == Precision::Fp32 ? 4 : 2;
}

/// Only fp16 scales the loss.
struct LossScaleConfig {
    /// A scale of 0 selects dynamic scaling.
    double fixed = 0;
    int initialPower = 16;
    Index window = 1000;
    int hysteresis = 2;
    bool consecutiveHysteresis = false;
    double minimum = 1;
};

/// Sizes are in elements.
struct ZeroConfig {
    int stage = 0;
    Index reduceBucketSize = 500'000'000;
    Index allgatherBucketSize = 500'000'000;
    bool overlapComm = true;
    // Only stage 3 uses these.
    Index subGroupSize = 1'000'000'000;
    Index prefetchBucketSize = 50'000'000;
    Index paramPersistenceThreshold = 100'000;
};

/// What `train --device` takes. A RunConfig never holds Auto.
SHARDSCOPE_ENUM(DeviceChoice, Auto, Cpu, Cuda);

struct RunConfig {
    int ranks = 1;
    DeviceChoice device = DeviceChoice::Cpu;
    CommBackend backend = CommBackend::Mpi;
    bool cudaAware = false;

    ModelConfig model;
    MoeConfig moe;
    DataConfig data;
    BatchConfig batch;
    OptimizerConfig optimizer;
    SchedulerConfig scheduler;
    /// The model computes with weights of this precision.
    Precision precision = Precision::Fp32;
    /// Gradients accumulate in `data_types.grad_accum_dtype`, by default in the weights' precision.
    Precision gradientPrecision = Precision::Fp32;
    LossScaleConfig lossScale;
    ZeroConfig zero;
    /// With 0, gradients are not clipped.
    double gradientClipping = 0;
    bool activationCheckpointing = false;

    Index steps = 0;
    Index seed = 0;
    /// With 0, only the last step is saved.
    Index saveInterval = 0;
    /// With 0, all checkpoints are kept.
    Index keepCheckpoints = 0;
    /// MemoryEvents, CompressionEvents and VarianceEvents come this many steps apart, and at least 1.
    Index diagnosticsInterval = 1;
    Index stepsPerPrint = 10;
    /// A run in which no rank makes progress for this long has stalled.
    double timeoutSeconds = 600;
    /// TensorBoard files go here, relative to the run's folder. With an empty path none are written.
    fs::path tensorboard;

    /// A checkpoint's `ds_config` gets this DeepSpeed part of the config, with "auto" filled in.
    Json deepspeed;
    /// In bf16, a step whose gradients are not finite is skipped. Otherwise it ends the run.
    bool checkGradOverflow = true;
};

} // namespace shardscope
