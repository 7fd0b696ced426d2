// Lets whole_model.py step a model in llama.cpp or ik_llama.cpp, whose structs differ from commit to commit.
//
//     c++ -O2 -shared -fPIC -I $L/include -I $L/ggml/include benchmarks/llama_shim.cc $LIBLLAMA -o shim.so
//
// For ik_llama.cpp add -DIK_LLAMA. The settings are the library's defaults, and ik_llama.cpp repacks its
// weights as with `-rtr 1`.

#include <llama.h>

#include <cstdint>
#include <cstdio>
#include <vector>

namespace {

llama_model* model = nullptr;
llama_context* context = nullptr;
int capacity = 0, next_position = 0;

#ifdef IK_LLAMA
#define SEQUENCE_0 0, 0  // The functions for a state take flags after the sequence.
int vocabulary() { return llama_n_vocab(model); }
void forget_all() { llama_kv_cache_clear(context); }
void move_sequence(int from, int to) {
  llama_kv_cache_seq_cp(context, from, to, -1, -1);
  llama_kv_cache_seq_rm(context, from, -1, -1);
}
#else
#define SEQUENCE_0 0
int vocabulary() { return llama_vocab_n_tokens(llama_model_get_vocab(model)); }
void forget_all() { llama_memory_clear(llama_get_memory(context), false); }
void move_sequence(int from, int to) {
  llama_memory_seq_cp(llama_get_memory(context), from, to, -1, -1);
  llama_memory_seq_rm(llama_get_memory(context), from, -1, -1);
}
#endif

}  // namespace

extern "C" {

// Returns the size of the vocabulary, or 0 on failure.
int shim_load(const char* path) {
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
      },
      nullptr);
  llama_backend_init();
  llama_model_params settings = llama_model_default_params();
#ifdef IK_LLAMA
  settings.repack_tensors = true;
#endif
  model = llama_model_load_from_file(path, settings);
  return model ? vocabulary() : 0;
}

// Starts an empty sequence. The context is kept if it fits, as llama-bench keeps it.
bool shim_start(int threads, int positions, bool will_repeat) {
  next_position = 0;
  if (context && positions == capacity) {
    forget_all();
    return true;
  }
  if (context) llama_free(context);
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = capacity = positions;
  settings.n_threads = settings.n_threads_batch = threads;
  settings.n_seq_max = will_repeat ? 2 : 1;
#ifndef IK_LLAMA
  settings.kv_unified = will_repeat;
#endif
  context = llama_init_from_model(model, settings);
  return context != nullptr;
}

// Returns the logits of the last `keep` tokens, or null on failure.
const float* shim_step(const int32_t* ids, int count, int keep) {
  llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int i = 0; i < count; ++i) {
    batch.token[i] = ids[i];
    batch.pos[i] = next_position++;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = 0;
    batch.logits[i] = i >= count - keep;
  }
  const int status = llama_decode(context, batch);
  llama_batch_free(batch);
  return status == 0 ? llama_get_logits(context) : nullptr;
}

// Fills the cache with `times` copies of what it holds. Returns its bytes, or 0 on failure.
int64_t shim_repeat(int times) {
  std::vector<uint8_t> state(llama_state_seq_get_size(context, SEQUENCE_0));
  if (!llama_state_seq_get_data(context, state.data(), state.size(), SEQUENCE_0)) return 0;
  for (int copy = 1; copy < times; ++copy) {
    // Reading a state replaces the sequence, so the earlier copies wait in another.
    move_sequence(0, 1);
    if (!llama_state_seq_set_data(context, state.data(), state.size(), SEQUENCE_0)) return 0;
  }
  move_sequence(1, 0);
  return llama_state_seq_get_size(context, SEQUENCE_0);
}
}
