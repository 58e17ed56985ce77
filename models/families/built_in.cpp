#include <tessera/models/family.h>

// Declares the function that the family's file defines, and adds what it returns. A static
// initialiser in that file would not do, since the linker leaves out files that nothing calls.
#define FAMILY(name)                  \
  extern KnownFamily name##_family(); \
  families.push_back(name##_family())

namespace tessera::detail {

std::vector<KnownFamily> built_in_families() {
  std::vector<KnownFamily> families;
  FAMILY(llama);
  FAMILY(motif);
  FAMILY(gpt2);
  FAMILY(mistral);
  FAMILY(qwen2);
  FAMILY(qwen3);
  FAMILY(gemma3);
  FAMILY(phi3);
  FAMILY(olmo2);
  FAMILY(granite);
  FAMILY(mixtral);
  FAMILY(qwen3_moe);
  FAMILY(granitemoe);
  FAMILY(deepseek);
  return families;
}

}  // namespace tessera::detail

#undef FAMILY
