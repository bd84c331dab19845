#include "engine/analysis/doctor/doctor.h"
#include "engine/analysis/values/damage.h"
#include "engine/containers/zip.h"
#include "engine/conversion/plan.h"
#include "engine/conversion/planning.h"
#include "engine/formats/open.h"
#include "tests/fuzz/targets.h"

#include <unistd.h>

#include <array>
#include <fstream>

namespace shardscope::fuzz {
namespace {

/// One file of a case, whose pickle is fuzzed; in torch.save's old form, all of it.
struct Victim {
    const char* folder;
    const char* file;
};

constexpr Victim dcpMetadata{"dcp-fsdp2-dp3/checkpoint", ".metadata"};
/// An input's first byte chooses among these, so new ones go last.
constexpr std::array torchVictims{
    Victim{"zero2-fp16-dp4/checkpoint/global_step3", "mp_rank_00_model_states.pt"},
    Victim{"zero2-fp16-dp4/checkpoint/global_step3", "zero_pp_rank_0_mp_rank_00_optim_states.pt"},
    Victim{"zero3-bf16-dp3/checkpoint/global_step3", "zero_pp_rank_0_mp_rank_00_model_states.pt"},
    Victim{"zero3-bf16-dp3/checkpoint/global_step3", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"},
    Victim{"onebit-adam-fp16-dp2/checkpoint/global_step12", "mp_rank_00_model_states.pt"},
    Victim{"moe-zero2-bf16-dp4-ep2/checkpoint/global_step3", "mp_rank_00_model_states.pt"},
    Victim{"3d-bf16-tp2-pp2-dp2/checkpoint/global_step3", "mp_rank_00_model_states.pt"},
    Victim{"ort-lamb-mixed-dp4/checkpoint", "ORT_checkpoint.ZeRO.1.3.ort.pt"}};

/// Folders of links to the cases' files, each with one file of its own.
class Workbench {
public:
    Workbench() = default;
    Workbench(const Workbench&) = delete;
    Workbench& operator=(const Workbench&) = delete;
    ~Workbench() { fs::remove_all(m_root); }

    fs::path place(const Victim& victim, std::string_view content) const {
        fs::path folder = m_root / victim.folder / victim.file;
        if (fs::create_directories(folder))
            for (const fs::directory_entry& entry : fs::directory_iterator(casePath(victim.folder)))
                if (entry.path().filename() != victim.file)
                    fs::create_symlink(entry.path(), folder / entry.path().filename());
        std::ofstream(folder / victim.file, std::ios::binary) << content;
        return folder;
    }

private:
    fs::path m_root = fs::temp_directory_path() / fmt::format("shardscope-fuzz-{}", ::getpid());
};

std::string originalOf(const Victim& victim) {
    return readFile(casePath(victim.folder) / victim.file);
}

/// Opens it, reads every value, and plans a conversion.
void exercise(const Victim& victim, std::string_view content) {
    static const Workbench workbench;
    auto layout = std::make_shared<const Layout>(openCheckpoint(workbench.place(victim, content)));
    requireWhole(*layout);
    Task task;
    consultDoctor({{{}}}, [&](const CheckpointRef&) { return layout; }, task);
    const Plan plan(layout, proposeReshape(*layout, {.dp = 2 * layout->topology.ep}));
    plan.fillsOf(0);
}

void openDcp(std::string_view input) {
    exercise(dcpMetadata, input);
}

void openTorchFiles(std::string_view input) {
    if (input.empty())
        return;
    const Victim& victim = torchVictims[static_cast<unsigned char>(input.front()) % torchVictims.size()];
    const std::string original = originalOf(victim);
    exercise(victim,
             zip::startsArchive(original) ? withPickle(original, input.substr(1)) : std::string(input.substr(1)));
}

std::vector<std::string> torchSeeds() {
    std::vector<std::string> seeds;
    for (const Victim& victim : torchVictims) {
        const std::string original = originalOf(victim);
        seeds.push_back(static_cast<char>(seeds.size()) +
                        (zip::startsArchive(original) ? pickleIn(original) : original));
    }
    return seeds;
}

} // namespace

std::vector<Target> checkpointTargets() {
    return {{"dcp", openDcp, [] { return std::vector{originalOf(dcpMetadata)}; }},
            {"readers", openTorchFiles, torchSeeds}};
}

} // namespace shardscope::fuzz
