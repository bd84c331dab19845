#include "engine/training/optimizers/compressed_mean.h"

#include "engine/training/state/device.h"
#include "engine/training/state/saved_state.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <numeric>

namespace shardscope::training {
namespace {

constexpr Index cosineSamples = 1024;

at::Tensor part(const at::Tensor& flat, Range range) {
    return flat.narrow(0, range.begin, range.size());
}

} // namespace

CompressedMean::CompressedMean(const ModelState& state, const std::vector<const Parameter*>& parameters, Scheme scheme)
    : m_state(state), m_scheme(scheme), m_segmentOf(state.parameters.size()), m_counts(state.world.size()) {
    if (scheme == Scheme::Joined)
        addUnit(parameters);
    else
        for (const Parameter* parameter : parameters)
            addUnit({parameter});

    Index messageBytes = 0;
    for (int server = 0; server < state.world.size(); ++server)
        for (Unit& unit : m_units) {
            const Index bytes = kernels::messageBytes(unit.chunks[server].size());
            unit.messages.push_back(std::exchange(messageBytes, messageBytes + bytes));
            m_counts[server] += bytes;
        }
    Index served = 0;
    for (Unit& unit : m_units)
        unit.serverOffset = std::exchange(served, served + unit.chunks[state.world.rank()].size());
    const Index elements = m_units.empty() ? 0 : m_units.back().span.end;
    m_sampleStride = (elements / cosineSamples) | 1; // odd, so that it does not keep to one column
    m_workerError = at::zeros({elements}, state.device);
    m_serverError = at::zeros({served}, state.device);
    m_messages = m_serverError.new_zeros({messageBytes}, at::kByte);
}

void CompressedMean::addUnit(const std::vector<const Parameter*>& parameters) {
    const Index ranks = m_state.world.size();
    const Index begin = m_units.empty() ? 0 : m_units.back().span.end;
    Index end = begin;
    for (const Parameter* parameter : parameters) {
        m_segmentOf[parameter->index] = m_segments.size();
        m_segments.push_back({parameter, m_units.size(), {end, end + parameter->size}});
        end += parameter->size;
    }
    const bool byOwner = m_scheme == Scheme::ByOwner;
    const Index length = byOwner ? end - begin : roundUp(end - begin, ranks * std::lcm(ranks, 8));
    m_segments.back().span.end = begin + length;
    Unit& unit = m_units.emplace_back(Unit{{begin, begin + length}});
    for (int server = 0; server < ranks; ++server)
        unit.chunks.push_back(byOwner ? m_state.ownedBy(*parameters.front(), server)
                                      : Range{length / ranks * server, length / ranks * (server + 1)});
}

Range CompressedMean::servedIn(const Segment& segment) const {
    const Unit& unit = m_units[segment.unit];
    const Range chunk = unit.chunks[m_state.world.rank()];
    const Index shift = unit.span.begin - segment.span.begin;
    const Range served = intersect({chunk.begin + shift, chunk.end + shift}, {0, segment.span.size()});
    return served.empty() ? Range() : served;
}

at::Tensor CompressedMean::workerErrorOf(const Segment& segment) const {
    return part(m_workerError, segment.span);
}

at::Tensor CompressedMean::serverErrorOf(const Segment& segment) const {
    const Unit& unit = m_units[segment.unit];
    const Range served = servedIn(segment);
    const Index inChunk = segment.span.begin + served.begin - unit.span.begin - unit.chunks[m_state.world.rank()].begin;
    return m_serverError.narrow(0, served.empty() ? 0 : unit.serverOffset + inChunk, served.size());
}

at::Tensor CompressedMean::sampleOf(const at::Tensor& values) const {
    return values.slice(0, 0, std::nullopt, m_sampleStride);
}

void CompressedMean::begin(bool diagnose) {
    m_diagnose = diagnose;
    m_squares = m_workerError.new_zeros({std::ssize(m_segments)}, at::kDouble);
}

void CompressedMean::add(const Parameter& parameter, const at::Tensor& momentum, double keep,
                         const at::Tensor& gradient, double gain) {
    const std::size_t index = m_segmentOf[parameter.index];
    Segment& segment = m_segments[index];
    float* error = m_workerError.data_ptr<float>() + segment.span.begin;
    double* squares = m_squares.data_ptr<double>() + index;
    runPass(m_state.device,
            kernels::Compensate{parameter.size, momentum.defined() ? momentum.data_ptr<float>() : nullptr,
                                static_cast<float>(keep), gradient.defined() ? numbersOf(gradient) : kernels::Numbers(),
                                static_cast<float>(gain), error, squares});
    if (const Index padding = segment.span.size() - parameter.size; padding > 0)
        runPass(m_state.device, kernels::SumSquares{padding, {error + parameter.size}, squares});
    if (m_diagnose)
        segment.sample = sampleOf(m_workerError.narrow(0, segment.span.begin, parameter.size)).clone();
}

void CompressedMean::compressAsWorker() {
    const at::Tensor squares = m_scheme == Scheme::Joined ? m_squares.sum() : m_squares;
    const at::Tensor unused = m_squares.new_zeros({1});
    const double* unitSquares = squares.data_ptr<double>();
    for (const Unit& unit : m_units) {
        for (std::size_t server = 0; server < unit.chunks.size(); ++server)
            runPass(m_state.device,
                    kernels::Compress{unit.chunks[server].size(),
                                      m_workerError.data_ptr<float>() + unit.span.begin + unit.chunks[server].begin,
                                      unitSquares, unit.span.size(),
                                      m_messages.data_ptr<std::uint8_t>() + unit.messages[server],
                                      unused.data_ptr<double>()});
        ++unitSquares;
    }
}

void CompressedMean::compressAsServer(const at::Tensor& received) {
    const int rank = m_state.world.rank();
    const at::Tensor squares = m_squares.new_zeros({std::ssize(m_units), 2});
    auto* sums = squares.data_ptr<double>();
    for (const Unit& unit : m_units) {
        const Index count = unit.chunks[rank].size();
        float* error = m_serverError.data_ptr<float>() + unit.serverOffset;
        const Index at = unit.messages[rank] - m_units.front().messages[rank];
        runPass(m_state.device, kernels::Average{count, received.data_ptr<std::uint8_t>() + at, m_counts[rank],
                                                 m_state.world.size(), error, sums});
        runPass(m_state.device, kernels::Compress{count, error, sums, count,
                                                  m_messages.data_ptr<std::uint8_t>() + unit.messages[rank], sums + 1});
        sums += 2;
    }
}

void CompressedMean::joinResult() {
    const Unit& unit = m_units.front();
    m_result = m_workerError.new_empty({unit.span.size()});
    for (std::size_t server = 0; server < unit.chunks.size(); ++server)
        runPass(m_state.device, kernels::Decompress{unit.chunks[server].size(),
                                                    m_messages.data_ptr<std::uint8_t>() + unit.messages[server],
                                                    nullptr, m_result.data_ptr<float>() + unit.chunks[server].begin});
    // DeepSpeed leaves the padding's output in its buffer, where it is the next input.
    const Segment& last = m_segments.back();
    const Range padding{last.span.begin + last.parameter->size, last.span.end};
    part(m_workerError, padding).add_(part(m_result, padding));
}

void CompressedMean::exchange() {
    const Communicator& world = m_state.world;
    if (world.size() == 1) {
        m_result = std::exchange(m_workerError, m_workerError.new_zeros(m_workerError.sizes()));
        return;
    }
    compressAsWorker();
    const Index mine = m_counts[world.rank()];
    const at::Tensor received = m_messages.new_empty({mine * world.size()});
    world.run({Collective::Kind::AllToAll, m_messages, m_counts, received, std::vector<Index>(world.size(), mine)},
              Purpose::Training);
    compressAsServer(received);
    world.run({Collective::Kind::AllGather, m_messages, m_counts}, Purpose::Training);
    if (m_scheme == Scheme::Joined)
        joinResult();
}

std::vector<std::pair<Range, const std::uint8_t*>> CompressedMean::chunksOf(const Parameter& parameter) const {
    std::vector<std::pair<Range, const std::uint8_t*>> chunks;
    const Unit& unit = m_units[segmentOf(parameter).unit];
    for (std::size_t server = 0; server < unit.chunks.size() && !m_result.defined(); ++server)
        if (const Range range = intersect(unit.chunks[server], {0, parameter.size}); !range.empty())
            chunks.emplace_back(range, m_messages.data_ptr<std::uint8_t>() + unit.messages[server]);
    return chunks;
}

void CompressedMean::read(const Parameter& parameter, Range range, const at::Tensor& mask,
                          const at::Tensor& values) const {
    if (m_result.defined()) {
        values.copy_(m_result.narrow(0, segmentOf(parameter).span.begin + range.begin, range.size()));
        if (mask.defined())
            values.mul_(part(mask, range));
    }
    for (const auto& [chunk, message] : chunksOf(parameter))
        if (chunk.begin >= range.begin && chunk.end <= range.end)
            runPass(m_state.device,
                    kernels::Decompress{chunk.size(), message,
                                        mask.defined() ? mask.data_ptr<std::uint8_t>() + chunk.begin : nullptr,
                                        values.data_ptr<float>() + chunk.begin - range.begin});
}

double CompressedMean::cosine(const std::vector<at::Tensor>& masks) const {
    std::vector<at::Tensor> exact;
    std::vector<at::Tensor> compressed;
    for (const Segment& segment : m_segments) {
        const Parameter& parameter = *segment.parameter;
        const at::Tensor& mask = masks[parameter.index];
        const at::Tensor values = m_workerError.new_empty({parameter.size});
        read(parameter, {0, parameter.size}, mask, values);
        compressed.push_back(sampleOf(values).clone());
        exact.push_back(mask.defined() ? segment.sample.mul(sampleOf(mask)) : segment.sample);
    }
    at::Tensor truth = at::cat(exact);
    m_state.world.sum(truth);
    truth = truth.to(at::kDouble);
    const at::Tensor got = at::cat(compressed).to(at::kDouble);
    return truth.dot(got).div(truth.norm().mul(got.norm())).item<double>();
}

std::optional<CompressionEvent> CompressedMean::end(const std::vector<at::Tensor>& masks) {
    std::optional<CompressionEvent> event;
    if (m_diagnose && !m_segments.empty()) {
        std::vector<at::Tensor> norms;
        for (const Segment& segment : m_segments)
            norms.insert(norms.end(), {workerErrorOf(segment).norm(), serverErrorOf(segment).norm()});
        const at::Tensor errors = at::stack(norms).cpu();
        const at::Tensor inputs = m_squares.sqrt().to(at::kFloat).cpu();
        const std::vector<float> zeros(m_state.parameters.size());
        event = {0, zeros, zeros, zeros, cosine(masks)};
        for (std::size_t at = 0; at < m_segments.size(); ++at) {
            const std::size_t index = m_segments[at].parameter->index;
            event->workerError[index] = errors.data_ptr<float>()[2 * at];
            event->serverError[index] = errors.data_ptr<float>()[2 * at + 1];
            event->norm[index] = inputs.data_ptr<float>()[at];
        }
    }
    m_result.reset();
    return event;
}

void CompressedMean::clearErrors() {
    m_workerError.zero_();
    m_serverError.zero_();
}

void CompressedMean::describe(ExtraState& extra) const {
    Json::Object starts;
    for (const Segment& segment : m_segments) {
        const std::string& name = segment.parameter->name;
        extra.local.push_back({"worker_error." + name, workerErrorOf(segment)});
        extra.local.push_back({"server_error." + name, serverErrorOf(segment)});
        starts.emplace_back(name, servedIn(segment).begin);
    }
    extra.values.set("server_error_start", std::move(starts));
}

void CompressedMean::restore(const SavedState& saved) {
    if (!saved.hasSideFiles())
        return;
    for (const Segment& segment : m_segments) {
        const std::string& name = segment.parameter->name;
        const at::Tensor error = workerErrorOf(segment);
        if (saved.samePartition()) {
            saved.readLocal("worker_error." + name, error);
            saved.readLocal("server_error." + name, serverErrorOf(segment));
            continue;
        }
        // The mean is still owed the workers' mean error, plus each chunk's server error.
        const Range real{0, segment.parameter->size};
        const at::Tensor owed = at::zeros({real.size()});
        for (const SideFile& file : saved.share()) {
            const at::Tensor worker = file.read("worker_error." + name);
            if (!worker.defined())
                continue;
            owed.add_(part(worker, real), 1.0 / saved.ranks());
            const at::Tensor server = file.read("server_error." + name);
            const Index start = file.values()["optimizer_state"]["server_error_start"][name].integer();
            if (const Range served = intersect({start, start + server.numel()}, real); !served.empty())
                part(owed, served).add_(server.narrow(0, 0, served.size()));
        }
        m_state.world.sum(owed);
        part(error, real).copy_(owed);
    }
}

Index CompressedMean::bytes() const {
    const Index received = m_counts[m_state.world.rank()] * m_state.world.size();
    const Index fullCopies = m_scheme == Scheme::Joined || m_state.world.size() == 1 ? 2 : 1;
    return (fullCopies * m_workerError.numel() + m_serverError.numel()) * 4 + m_messages.numel() + received;
}

} // namespace shardscope::training
