#include "engine/analysis/signal.h"

#include "engine/support/text.h"
#include "kernels/statistics.h"

namespace shardscope {
namespace {

const Content* numbersOf(const Tensor& tensor, std::string_view role) {
    const Content* content = tensor.find(role);
    return content && canConvert(content->dtype, DType::F32) ? content : nullptr;
}

} // namespace

std::vector<std::string> signalsOf(const Tensor& tensor) {
    std::vector<std::string> names;
    for (const Content& content : tensor.contents)
        if (canConvert(content.dtype, DType::F32))
            names.push_back(content.role);
    if (numbersOf(tensor, role::expAvg) && numbersOf(tensor, role::expAvgSq))
        names.emplace_back(signal_name::update);
    if (numbersOf(tensor, role::master) && numbersOf(tensor, role::weight))
        names.emplace_back(signal_name::masterMinusWeight);
    return names;
}

std::optional<Signal> findSignal(const Layout& layout, const Tensor& tensor, std::string_view name) {
    if (name.empty() && !tensor.contents.empty())
        name = tensor.bestWeights() ? tensor.bestWeights()->role : tensor.contents.front().role;
    Signal signal{.name = std::string(name), .tensor = &tensor, .content = numbersOf(tensor, name)};
    if (signal.content)
        return signal;
    if (name == signal_name::update) {
        signal.kind = Signal::Kind::Update;
        signal.content = numbersOf(tensor, role::expAvg);
        signal.second = numbersOf(tensor, role::expAvgSq);
        signal.eps = epsOf(layout, tensor);
    } else if (name == signal_name::masterMinusWeight) {
        signal.kind = Signal::Kind::MasterMinusWeight;
        signal.content = numbersOf(tensor, role::master);
        signal.second = numbersOf(tensor, role::weight);
    }
    return signal.content && signal.second ? std::optional(signal) : std::nullopt;
}

Signal requireSignal(const Layout& layout, const Tensor& tensor, std::string_view name) {
    if (std::optional<Signal> signal = findSignal(layout, tensor, name))
        return *signal;
    const std::vector<std::string> names = signalsOf(tensor);
    if (names.empty())
        refuse("{} holds no real numbers that can be read", tensor.name);
    refuse("{} has no {}; it has {}", tensor.name, name, join(names, ", "));
}

const Tensor& requireTensor(const Layout& layout, std::string_view name) {
    const Tensor* tensor = layout.find(name);
    if (!tensor)
        refuse("no tensor is called {}; `shardscope inspect` lists them", name);
    return *tensor;
}

void chooseReplica(Signal& signal, std::optional<Index> replica) {
    if (!replica)
        return;
    const Index replicas = signal.second ? 1 : std::ssize(signal.content->replicas);
    if (*replica < 0 || *replica >= replicas)
        refuse("the {} of {} has {}, counted from 0", signal.name, signal.tensor->name, counted(replicas, "replica"));
    signal.replica = *replica;
}

Signal counterpartOf(const Signal& signal, const Layout& other, const Tensor* tensor) {
    if (!tensor)
        refuse("the other checkpoint has no {}", signal.tensor->name);
    if (tensor->shape != signal.tensor->shape)
        refuse("{} has the shape {} here and {} in the other checkpoint", tensor->name,
               formatShape(signal.tensor->shape), formatShape(tensor->shape));
    const bool standsIn = (signal.name == role::master || signal.name == role::weight) && !tensor->find(signal.name);
    const std::optional<Signal> found =
        findSignal(other, *tensor, standsIn && tensor->bestWeights() ? "" : signal.name);
    if (!found)
        refuse("{} has no {} in the other checkpoint", tensor->name, signal.name);
    return *found;
}

std::optional<double> hyperparameterOf(const Layout& layout, const Tensor& tensor, std::string_view key) {
    const std::vector<ParameterGroup>& groups = layout.state.groups;
    if (!tensor.group || std::cmp_greater_equal(*tensor.group, groups.size()))
        return std::nullopt;
    return py::scalarOf(groups[*tensor.group].hyperparameters[key]);
}

float epsOf(const Layout& layout, const Tensor& tensor) {
    return static_cast<float>(hyperparameterOf(layout, tensor, "eps").value_or(1e-8));
}

void deriveSignal(const Signal& signal, std::span<const float> first, const float* second, float* out) {
    if (signal.kind == Signal::Kind::Update)
        kernels::adamUpdate(first, second, signal.eps, out);
    else
        std::transform(first.begin(), first.end(), second, out, std::minus<>());
}

void SignalReader::read(const Signal& signal, Range range, float* out) {
    m_reader.read({*signal.tensor, *signal.content, signal.replica}, range, out);
    if (signal.second) {
        m_second.resize(range.size());
        m_reader.read({*signal.tensor, *signal.second}, range, m_second.data());
        deriveSignal(signal, {out, m_second.size()}, m_second.data(), out);
    }
}

void SignalReader::read(const Signal& signal, const Box& box, float* out) {
    m_reader.read({*signal.tensor, *signal.content, signal.replica}, box, DType::F32,
                  reinterpret_cast<std::byte*>(out));
    if (signal.second) {
        m_second.resize(elementsOf(box.size));
        m_reader.read({*signal.tensor, *signal.second}, box, DType::F32, reinterpret_cast<std::byte*>(m_second.data()));
        deriveSignal(signal, {out, m_second.size()}, m_second.data(), out);
    }
}

void ChunkReader::moveTo(Range range, std::optional<std::size_t> replica) {
    m_range = range;
    m_replica = replica;
    m_loaded.clear();
}

std::span<const float> ChunkReader::read(const Tensor& tensor, const Content& content) {
    const std::size_t slot = std::ranges::find(m_loaded, &content) - m_loaded.begin();
    if (slot == m_buffers.size())
        m_buffers.emplace_back();
    if (slot == m_loaded.size()) {
        m_buffers[slot].resize(std::max<std::size_t>(m_buffers[slot].size(), m_range.size()));
        m_reader.read({tensor, content, m_replica}, m_range, m_buffers[slot].data());
        m_loaded.push_back(&content);
    }
    return std::span(m_buffers[slot]).first(m_range.size());
}

std::span<const float> ChunkReader::read(const Signal& signal) {
    const std::span<const float> first = read(*signal.tensor, *signal.content);
    if (!signal.second)
        return first;
    m_derived.resize(std::max(m_derived.size(), first.size()));
    deriveSignal(signal, first, read(*signal.tensor, *signal.second).data(), m_derived.data());
    return std::span(m_derived).first(first.size());
}

} // namespace shardscope
