#include "engine/training/state/block.h"

#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/function_hook.h>

#include <unordered_set>

namespace shardscope::training {
namespace {

namespace autograd = torch::autograd;

struct GradientTaker final : autograd::PostAccumulateGradHook {
    std::function<void(const at::Tensor&)> take;

    void operator()(const at::Tensor& parameter) override {
        if (parameter.grad().defined())
            take(std::exchange(parameter.mutable_grad(), at::Tensor()));
    }
};

struct NodeHook final : autograd::FunctionPreHook {
    explicit NodeHook(std::function<void()> given) : call(std::move(given)) {}

    autograd::variable_list operator()(const autograd::variable_list& gradients) override {
        call();
        return gradients;
    }

    std::function<void()> call;
};

struct Backward final : torch::CustomClassHolder {
    TensorFunction function;
};

struct Opaque final : autograd::Function<Opaque> {
    static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& input, const at::Tensor&,
                              const TensorFunction& function, const c10::intrusive_ptr<Backward>& backward) {
        context->saved_data["backward"] = c10::IValue::make_capsule(backward);
        return function(input);
    }

    static autograd::variable_list backward(autograd::AutogradContext* context, autograd::variable_list gradients) {
        // The function is moved out, so that what it holds is freed now rather than with the entire graph.
        const c10::IValue saved = std::move(context->saved_data["backward"]);
        return {static_cast<Backward&>(*saved.toCapsule()).function(gradients[0]), {}, {}, {}};
    }
};

} // namespace

at::Tensor Block::operator()(const at::Tensor& input) {
    if (!m_link.call)
        return forward(input);
    return m_link.call([this](const at::Tensor& given) { return forward(given); }, input);
}

ModelParts partsOf(torch::nn::Module& model) {
    ModelParts parts;
    for (const auto& item : model.named_parameters())
        if (item.value().defined())
            parts.parameters.push_back({item.key(), item.value()});
    for (const auto& item : model.named_buffers())
        if (item.value().defined())
            parts.buffers.push_back({item.key(), item.value()});
    for (const auto& item : model.named_modules("", false)) {
        auto* block = dynamic_cast<Block*>(item.value().get());
        if (block != nullptr && (parts.blocks.empty() || !item.key().starts_with(parts.blocks.back().first)))
            parts.blocks.emplace_back(item.key() + '.', &block->m_link);
    }
    return parts;
}

void takeGradients(const at::Tensor& parameter, std::function<void(const at::Tensor&)> take) {
    std::unique_ptr<GradientTaker> taker;
    if (take) {
        taker = std::make_unique<GradientTaker>();
        taker->take = std::move(take);
    }
    autograd::impl::set_post_acc_grad_hooks(parameter, std::move(taker));
}

at::Tensor withGradient(const at::Tensor& input, const TensorFunction& forward, TensorFunction backward) {
    const auto holder = c10::make_intrusive<Backward>();
    holder->function = std::move(backward);
    // It makes autograd call `backward` even if the input, such as token ids, has no gradient.
    const at::Tensor anchor = at::empty({0}).requires_grad_();
    return Opaque::apply(input, anchor, forward, holder);
}

Index nextNode() {
    return static_cast<Index>(at::sequence_number::peek());
}

Index runningNode() {
    return static_cast<Index>(autograd::get_current_node()->sequence_nr());
}

void beforeRanges(const at::Tensor& root, const std::vector<Range>& ranges,
                  const std::function<void(std::size_t)>& begin) {
    std::vector<autograd::Node*> latest(ranges.size());
    std::unordered_set<autograd::Node*> seen{nullptr};
    for (std::vector<autograd::Node*> waiting{root.grad_fn().get()}; !waiting.empty();) {
        autograd::Node* node = waiting.back();
        waiting.pop_back();
        if (!seen.insert(node).second)
            continue;
        for (const autograd::Edge& edge : node->next_edges())
            waiting.push_back(edge.function.get());
        const auto number = static_cast<Index>(node->sequence_nr());
        const auto range = std::ranges::upper_bound(ranges, number, {}, &Range::end);
        if (range == ranges.end() || number < range->begin)
            continue;
        if (autograd::Node*& last = latest[range - ranges.begin()]; !last || last->sequence_nr() < node->sequence_nr())
            last = node;
    }
    for (std::size_t range = 0; range < ranges.size(); ++range)
        if (latest[range] != nullptr)
            latest[range]->add_pre_hook(std::make_unique<NodeHook>([begin, range] { begin(range); }));
}

} // namespace shardscope::training
