#pragma once

// The whole public API. Anything in a namespace `detail`, or marked "For the library", may change
// in any release.

#include <tessera/dtensor/comm/device_mesh.h>
#include <tessera/dtensor/comm/recorder.h>
#include <tessera/dtensor/comm/world.h>
#include <tessera/dtensor/cross_entropy.h>
#include <tessera/dtensor/dispatch/deferred_init.h>
#include <tessera/dtensor/dispatch/registry.h>
#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/factories.h>
#include <tessera/dtensor/fused/fused.h>
#include <tessera/dtensor/local_map.h>
#include <tessera/dtensor/support/random.h>
#include <tessera/fsdp/fully_shard.h>
#include <tessera/models/gpt2.h>
#include <tessera/models/hugging_face.h>
#include <tessera/models/llama.h>
#include <tessera/models/motif.h>
#include <tessera/models/plans.h>
#include <tessera/pipeline/pipeline.h>
#include <tessera/plans/autocast.h>
#include <tessera/plans/boundary.h>
#include <tessera/plans/gradient_sync.h>
#include <tessera/plans/module.h>
#include <tessera/plans/recompute.h>
#include <tessera/plans/saved_tensors.h>
#include <tessera/plans/state_dict.h>
#include <tessera/plans/styles.h>
#include <tessera/training/checkpoint.h>
#include <tessera/training/explain.h>
#include <tessera/training/gradients.h>
#include <tessera/training/muon.h>
#include <tessera/training/optimizers.h>
#include <tessera/training/token_data.h>
#include <tessera/training/trace.h>
#include <tessera/training/trainer.h>
