#include "views/common/terms.h"

#include <QHash>

namespace shardscope {

QString explanationOf(const QString& term) {
    static const QHash<QString, QString> terms{
        {"Step", "The number of times that the optimizer has updated the weights"},
        {"Samples", "The number of examples trained on so far"},
        {"Loss", "How wrong the model is on the batches that it trains on. Lower is better."},
        {"Validation", "The loss on data that the model does not train on"},
        {"Step time", "The mean time of the last steps"},
        {"Time left", "The steps that remain, at the present speed"},
        {"Sent by a rank", "The bytes that one rank has sent to the others. A rank is one training process."},
        {"Sent in a step", "The bytes that one rank sends to the others for one update"},
        {"Gradient norm", "The length of the gradient before clipping. It often jumps just before the loss does."},
        {"Learning rate", "The factor on each update, as the scheduler has set it"},
        {"Tokens a second", "The tokens that all ranks together train on in a second"},
        {"Samples a second", "The examples that all ranks together train on in a second"},
        {"Loss scale", "The factor that keeps small fp16 gradients from becoming zero. It halves when they overflow."},
        {"Balancing loss", "The extra loss that makes the router use all experts evenly"},
        {"Device memory", "The most that a rank has had allocated on its GPU"},
        {"Host memory of rank 0", "The resident memory of the first training process"},
        {"Time of a step", "Where each rank's time goes. The Timeline view shows who waits for whom."},
        {"Expert load", "The tokens that the router sent to each expert"},
        {"Health map", "How much each layer has changed against what is usual. Bright cells deserve a look."},
        {"Layers", "A layer is a numbered block such as layers.3, or else the module that holds a tensor"},
        {"Distributions", "How many elements have each magnitude. A ridge that moves right is growing."},
        {"Parameter groups", "Sets of parameters that share a learning rate and other settings of the optimizer"},
        {"Other state", "What the checkpoint holds besides tensors, such as the scheduler and counters"},
        {"Findings", "What the doctor's rules have found in the weights and the optimizer's state"},
        {"Saved by a rank", "The bytes that one rank has not had to send, thanks to compression"},
        {"Frozen at step",
         "From this step on the variance is fixed, and the momentum is sent as one bit for each element"},
        {"Freezes at step",
         "From this step on the variance will be fixed, and the momentum be sent as one bit for each element"},
        {"Masked elements",
         "Elements without a variance, whose momentum is kept at zero so that their update stays finite"},
        {"Masked", "Elements without a variance, whose momentum is kept at zero so that their update stays finite"},
        {"Relative error", "What compression has lost and still owes, as a share of what it compressed"},
        {"Largest errors", "The layers that compression fits worst. Click one to see its elements."},
        {"Worker error, and server error (dotted)",
         "Each rank compresses its own momentum as a worker, and its part of the average as a server"},
        {"Cosine to the true average", "1 means that the compressed average points the same way as the true one"},
        {"Change of the variance", "How fast the variance still moves. It should be under 4% when it freezes."},
        {"Peak memory", "The most that one rank needs at any moment, with the activations"},
        {"Parameters in all", "The number of weights in the model"},
    };
    return terms.value(term);
}

} // namespace shardscope
