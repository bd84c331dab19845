#include "engine/analysis/values/quantity.h"
#include "engine/layout/tensor_reader.h"
#include "engine/runs/watch/compression.h"

#include <algorithm>
#include <cmath>

namespace shardscope {
namespace {

constexpr Index chunkElements = 1 << 18;

struct TensorErrors {
    /// Each rank whose errors the checkpoint has gets one entry.
    std::vector<double> workerSquares;
    std::map<int, double> serverSquares;
    double momentumSquares = 0;
    MaskedTensor mask;
};

class ErrorReader {
public:
    ErrorReader(SourceFiles& files, Task& task) : m_layout(files.layout()), m_reader(files), m_task(task) {}

    TensorErrors read(const Tensor& tensor) {
        const Range all{0, elementsOf(tensor.shape)};
        TensorErrors errors{.mask = {tensor.name, all.size()}};
        if (const Content* worker = tensor.find(role::workerError))
            for (std::size_t replica = 0; replica < worker->replicas.size(); ++replica)
                errors.workerSquares.push_back(squares({tensor, *worker, replica}, all));
        if (const Content* server = tensor.find(role::serverError))
            readServerErrors(tensor, *server, errors);
        if (const Content* momentum = tensor.find(role::expAvg))
            errors.momentumSquares = squares({tensor, *momentum, 0}, all);
        countMasked(tensor, errors.mask);
        return errors;
    }

private:
    template <class Visit>
    void inChunks(Range range, Visit visit) {
        for (Index begin = range.begin; begin < range.end; begin += chunkElements) {
            m_task.checkCancelled();
            visit(Range{begin, std::min(range.end, begin + chunkElements)});
        }
    }

    std::span<const float> load(const Values& values, Range range, std::vector<float>& buffer) {
        buffer.resize(static_cast<std::size_t>(range.size()));
        m_reader.read(values, range, buffer.data());
        return buffer;
    }

    double squares(const Values& values, Range range) {
        double sum = 0;
        inChunks(range, [&](Range chunk) {
            for (const double value : load(values, chunk, m_values))
                sum += value * value;
        });
        return sum;
    }

    void readServerErrors(const Tensor& tensor, const Content& server, TensorErrors& errors) {
        for (const Part& part : server.replicas.front())
            part.placement.forEachPiece([&](const Piece& piece) {
                const int rank = m_layout.files.at(static_cast<std::size_t>(piece.address.file)).rank;
                errors.serverSquares[rank] += squares({tensor, server, 0}, piece.range);
            });
    }

    void countMasked(const Tensor& tensor, MaskedTensor& counts) {
        const Content* mask = tensor.find(role::mask);
        const Content* variance = tensor.find(role::expAvgSq);
        const double epsilon = hyperparameterOf(m_layout, tensor, "eps").value_or(1e-8);
        inChunks({0, counts.elements}, [&](Range chunk) {
            m_mask.assign(static_cast<std::size_t>(chunk.size()), 1);
            if (mask)
                counts.masked += std::ranges::count(load({tensor, *mask, 0}, chunk, m_mask), 0.0F);
            if (variance)
                for (std::size_t at = 0; const double value : load({tensor, *variance, 0}, chunk, m_values))
                    counts.exposed += m_mask[at++] != 0 && value <= epsilon * epsilon ? 1 : 0;
        });
    }

    const Layout& m_layout;
    TensorReader m_reader;
    Task& m_task;
    std::vector<float> m_values;
    std::vector<float> m_mask;
};

} // namespace

CompressionReport compressionOf(const Layout& layout, const CompressionRequest& request, Task& task) {
    std::vector<const Tensor*> tensors;
    std::vector<std::string> names;
    for (const Tensor& tensor : layout.tensors)
        if (tensor.find(role::workerError)) {
            tensors.push_back(&tensor);
            names.push_back(tensor.name);
        }
    if (tensors.empty())
        return {.absence = "This checkpoint holds no compression errors. Those of 1-bit Adam, 1-bit LAMB and 0/1 Adam "
                           "do, once they compress."};
    SourceFiles files(layout);
    std::vector<TensorErrors> errors(tensors.size());
    task.begin("Reading compression errors", std::ssize(tensors));
    parallelFor(std::ssize(tensors), [&](Index at, int) {
        errors[static_cast<std::size_t>(at)] = ErrorReader(files, task).read(*tensors[static_cast<std::size_t>(at)]);
        task.advance(1);
    });

    CompressionReport report{.frozen = true};
    std::vector<float> momenta;
    std::map<int, double> serverSquares;
    for (const TensorErrors& tensor : errors) {
        momenta.push_back(static_cast<float>(std::sqrt(tensor.momentumSquares)));
        report.masked.push_back(tensor.mask);
        report.elements += tensor.mask.elements;
        for (const auto& [rank, squares] : tensor.serverSquares)
            serverSquares[rank] += squares;
    }
    // DeepSpeed's flat groups keep the server error of only their first tensors, whose total would mislead.
    if (std::ranges::any_of(tensors, [](const Tensor* tensor) { return !tensor->find(role::serverError); }))
        serverSquares.clear();
    const ErrorRows rows(names, request.byTensor);
    std::vector<Index> columns;
    std::vector<std::vector<float>> values;
    for (std::size_t rank = 0; rank < errors.front().workerSquares.size(); ++rank) {
        std::vector<float> norms;
        for (const TensorErrors& tensor : errors)
            norms.push_back(
                rank < tensor.workerSquares.size() ? static_cast<float>(std::sqrt(tensor.workerSquares[rank])) : 0);
        columns.push_back(static_cast<Index>(rank));
        values.push_back(rows.relative(norms, momenta));
        RankError& total = report.ranks.emplace_back(RankError{static_cast<int>(rank), totalNorm(norms)});
        if (const auto server = serverSquares.find(total.rank); server != serverSquares.end())
            total.server = std::sqrt(server->second);
    }
    report.map = rows.map(std::move(columns), values);
    rankMasked(report.masked);
    report.worst = worstRowsOf(report.map, false);
    if (!report.masked.empty() && report.masked.front().exposed > 0)
        report.advice = {Severity::Warning, "unmasked_zero_variance",
                         "Some elements have a variance of about zero and no mask, so each compressed step moves them "
                         "by the momentum's scale over eps.",
                         "Give them an exp_avg_mask, or freeze later."};
    else if (std::ssize(report.ranks) < layout.topology.dp)
        report.advice = {Severity::Note, "errors_dropped",
                         "DeepSpeed saves only rank 0's errors, and discards those too when it loads."};
    return report;
}

} // namespace shardscope
