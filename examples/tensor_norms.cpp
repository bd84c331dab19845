// Prints the norm of each weight of a checkpoint, and merges it: tensor_norms CHECKPOINT [OUT]

#include <shardscope/checkpoint.h>
#include <shardscope/operations.h>

#include <cmath>
#include <numeric>

using namespace shardscope;

int main(int argc, char** argv) try {
    if (argc < 2)
        refuse("usage: tensor_norms CHECKPOINT [OUT]");
    const Layout layout = openCheckpoint(argv[1]);
    requireWhole(layout);
    SourceFiles files(layout);
    TensorReader reader(files);
    for (const Tensor& tensor : layout.tensors) {
        const Content* weights = tensor.bestWeights();
        if (weights == nullptr)
            continue;
        const Index count = elementsOf(tensor.shape);
        std::vector<float> values(count);
        reader.read({tensor, *weights}, Range{0, count}, values.data());
        fmt::print("{} {:.6g}\n", tensor.name,
                   std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0)));
    }
    if (argc > 2)
        perform(MergeRequest{.source = {argv[1]}, .destination = argv[2]});
} catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return error.exitStatus();
}
