// Trains a module of your own with ZeRO-3: mpirun -np 2 own_module SAVE_FOLDER

#include <shardscope/training.h>
#include <torch/nn/modules/linear.h>

using namespace shardscope;

/// Stages 0 to 2 take any module. At stage 3, a Block has its full parameters only while it runs.
struct Residual : training::Block {
    at::Tensor forward(const at::Tensor& x) override { return x + down(up(x).tanh()); }

    torch::nn::Linear up = register_module("up", torch::nn::Linear(4, 32));
    torch::nn::Linear down = register_module("down", torch::nn::Linear(32, 4));
};

struct Network : torch::nn::Module {
    at::Tensor forward(const at::Tensor& x) { return head((*second)((*first)(x))); }

    std::shared_ptr<Residual> first = register_module("first", std::make_shared<Residual>());
    std::shared_ptr<Residual> second = register_module("second", std::make_shared<Residual>());
    torch::nn::Linear head = register_module("head", torch::nn::Linear(4, 1));
};

int main(int argc, char** argv) {
    RunConfig config;
    config.optimizer.learningRate = 0.01;
    config.zero = {.stage = 3, .paramPersistenceThreshold = 0};
    const training::Cluster cluster(config);

    at::manual_seed(0);
    Network network;
    training::Engine engine(network, config, cluster);
    for (int step = 1; step <= 300; ++step) {
        engine.accumulate([&] {
            const at::Tensor x = at::randn({64, 4}, cluster.device()); // each rank draws its own
            return at::mse_loss(network.forward(x), x.sin().sum(1, true));
        });
        const training::StepResult result = engine.step();
        if (cluster.world().rank() == 0 && (step == 1 || step % 100 == 0))
            fmt::print("step {} loss {:.4f}\n", step, result.loss);
    }
    if (argc > 1)
        engine.save(argv[1]);
}
