#include "engine/formats/quantized/dequantized.h"

#include "engine/edits/tensor_list.h"
#include "engine/formats/common/quantization.h"
#include "engine/formats/quantized/schemes.h"
#include "engine/support/text.h"

#include <re2/re2.h>

#include <set>
#include <unordered_set>

namespace shardscope {
namespace {

/// Other methods store tensors of the same names, and may transform the weights in ways that only their config shows.
bool isKnownMethod(const Json& config) {
    static const std::set<std::string, std::less<>> known{"bitsandbytes", "compressed-tensors", "fbgemm_fp8",
                                                          "fp8",          "modelopt",           "mxfp8"};
    const Json& transforms = config["transform_config"];
    return (!config["quant_method"].isString() || known.contains(config["quant_method"].string())) &&
           (!transforms.isObject() || transforms.object().empty());
}

std::string methodOf(const Json& config, const std::string& name) {
    if (config["quant_method"].isString())
        return fmt::format("the method '{}'", config["quant_method"].string());
    for (const auto& [ending, method] : {std::pair("qweight", "GPTQ or AWQ"),
                                         {"_blocks", "MXFP4"},
                                         {"weight_packed", "compressed-tensors"},
                                         {"W_q", "HQQ"},
                                         {"._data", "Quanto"},
                                         {"qdata", "torchao"}})
        if (name.ends_with(ending))
            return method;
    return "an unknown method";
}

bool isScaleOfActivations(const Tensor& tensor) {
    static const RE2 name(R"(.*[._](input_scale(_ub)?|activation_scale|output_scale)|.*\.(q|k|v|kv|prob)_scale)");
    return tensor.shape.size() < 2 && tensor.contents.size() == 1 && !tensor.group && RE2::FullMatch(tensor.name, name);
}

class Dequantizer {
public:
    explicit Dequantizer(const Layout& stored) : m_stored(stored), m_layout(stored) {}

    Layout run(KeptScales kept) {
        findWeights();
        findUnknownCodes();
        for (Finding& problem : m_problems) {
            if (problem.tensors.size() > 1)
                problem.message += fmt::format(" ({} in all)", counted(std::ssize(problem.tensors), "such tensor"));
            m_layout.findings.push_back(std::move(problem));
        }
        if (m_weights.empty())
            return std::move(m_layout);
        const std::string kinds = joinFirst({m_descriptions.begin(), m_descriptions.end()}, 3);
        m_layout.flavour += (m_layout.flavour.empty() ? "" : ", ") + kinds;
        m_layout.findings.push_back({.severity = Severity::Note,
                                     .code = std::string(finding::dequantized),
                                     .message = fmt::format("{} of {} count as the values that they stand for",
                                                            counted(std::ssize(m_weights), "weight"), kinds)});
        if (kept == KeptScales::None)
            leaveOutScalesOfActivations();
        if (kept != KeptScales::All)
            removeScales();
        return std::move(m_layout);
    }

private:
    void findWeights() {
        const TensorsByName tensors(m_stored);
        SourceFiles files(m_stored);
        TensorReader reader(files);
        const quantized::Source source{tensors, quantizationConfigOf(m_stored), reader};
        for (std::size_t index = 0; isKnownMethod(source.config) && index < m_stored.tensors.size(); ++index) {
            const Tensor& codes = m_stored.tensors[index];
            // A tensor with a master or moments is trained, and so is more than its codes.
            if (codes.contents.size() != 1 || codes.contents.front().role != role::weight)
                continue;
            try {
                for (const auto scheme : {quantized::asBitsAndBytes4, quantized::asBitsAndBytes8, quantized::asFloat8})
                    if (std::optional<quantized::Weight> weight =
                            m_weights.contains(&codes) ? std::nullopt : scheme(source, codes))
                        replace(index, std::move(*weight));
            } catch (const Error& error) {
                const bool isDamage = error.kind() == Error::Kind::Finding;
                report(isDamage ? finding::damagedQuantization : finding::unknownQuantization, codes, error.what());
            }
        }
    }

    void replace(std::size_t index, quantized::Weight weight) {
        Tensor& tensor = m_layout.tensors[index];
        tensor.shape = weight.shape;
        tensor.contents = {dequantize(std::move(weight.quantization), weight.dtype)};
        tensor.precision.reset();
        m_weights.insert(&m_stored.tensors[index]);
        m_scales.insert(weight.scales.begin(), weight.scales.end());
        m_descriptions.insert(weight.description);
    }

    void findUnknownCodes() {
        const Json& config = quantizationConfigOf(m_stored);
        for (const Tensor& tensor : m_stored.tensors)
            if (holdsCodes(m_stored, tensor) && !m_weights.contains(&tensor) && !m_scales.contains(&tensor) &&
                !m_reported.contains(&tensor))
                report(finding::unknownQuantization, tensor,
                       fmt::format("{} is quantized by {}, in a form that Shardscope does not dequantize", tensor.name,
                                   methodOf(config, tensor.name)));
    }

    void report(std::string_view code, const Tensor& tensor, const std::string& reason) {
        auto problem = std::ranges::find(m_problems, code, &Finding::code);
        if (problem == m_problems.end())
            problem = m_problems.insert(problem, {.severity = Severity::Warning,
                                                  .code = std::string(code),
                                                  .message = reason,
                                                  .advice = "Its codes are shown and compared as they are stored."});
        problem->tensors.push_back(tensor.name);
        m_reported.insert(&tensor);
    }

    void leaveOutScalesOfActivations() {
        std::vector<std::string> names;
        for (const Tensor& tensor : m_stored.tensors)
            if (isScaleOfActivations(tensor) && m_scales.insert(&tensor).second)
                names.push_back(tensor.name);
        if (!names.empty())
            m_layout.findings.push_back(
                {.severity = Severity::Warning,
                 .code = "activation_scales",
                 .message = fmt::format("the scales of activations mean nothing beside dequantized weights, and are "
                                        "left out: {}",
                                        joinFirst(names, 3))});
    }

    void removeScales() {
        std::vector<std::size_t> kept;
        for (std::size_t index = 0; index < m_stored.tensors.size(); ++index) {
            const Tensor& stored = m_stored.tensors[index];
            if (!m_scales.contains(&stored))
                kept.push_back(index);
            // The ledger looks for each record among the layout's replicas, where these no longer are.
            if (m_scales.contains(&stored) || m_weights.contains(&stored))
                for (const Content& content : stored.contents)
                    markRedundant(m_layout, content);
        }
        keepTensors(m_layout, kept);
    }

    const Layout& m_stored;
    Layout m_layout;
    /// These point into the stored layout.
    std::unordered_set<const Tensor*> m_weights, m_scales, m_reported;
    std::set<std::string> m_descriptions;
    std::vector<Finding> m_problems;
};

} // namespace

std::optional<Layout> dequantized(const Layout& layout, KeptScales kept) {
    return isQuantized(layout) ? std::optional(Dequantizer(layout).run(kept)) : std::nullopt;
}

bool hasFinding(const Layout& layout, std::string_view code) {
    return std::ranges::find(layout.findings, code, &Finding::code) != layout.findings.end();
}

const Finding* whyStillQuantized(const Layout& dequantized) {
    const auto found = std::ranges::find_if(dequantized.findings, [](const Finding& finding) {
        return finding.code == finding::unknownQuantization || finding.code == finding::damagedQuantization;
    });
    return found == dequantized.findings.end() ? nullptr : &*found;
}

std::shared_ptr<const Layout> fullyDequantized(std::shared_ptr<const Layout> layout) {
    std::optional<Layout> values = dequantized(*layout, KeptScales::None);
    if (!values)
        return layout;
    if (const Finding* problem = whyStillQuantized(*values))
        refuse("--dtype cannot convert this quantized model: {}. Leave out --dtype, and every tensor keeps its type",
               problem->message);
    return std::make_shared<const Layout>(std::move(*values));
}

} // namespace shardscope
