// Prints what llama.cpp computes from a file, as raw float32. Its own programs take only text, and print no logits.
//
// llama_outputs MODEL logits|states|pooled "TOKEN TOKEN ..." [ADAPTER]
#include <cstdio>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "llama.h"

static bool process(llama_context* context, llama_process_type type, const std::vector<llama_token>& tokens) {
  llama_batch_ext* batch = llama_batch_ext_init(context);
  for (llama_pos i = 0; i < llama_pos(tokens.size()); ++i) {
    const llama_pos axes[] = {i, i, i, 0};  // Only multimodal RoPE reads more than the first.
    llama_batch_ext_add_token(batch, 0, tokens[i]);
    llama_batch_ext_set_pos(batch, i, axes);
    llama_batch_ext_set_output_logits(batch, i, true);
  }
  return llama_process(context, type, batch) == 0;
}

int main(int count, char** arguments) {
  const std::string kind = arguments[2];
  std::istringstream words(arguments[3]);
  std::vector<llama_token> tokens{std::istream_iterator<llama_token>(words), {}};

  llama_backend_init();
  llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = settings.n_ubatch = 256;
  settings.n_threads = settings.n_threads_batch = 1;
  // Without its roundings, a small difference from the original shows.
  settings.type_k = settings.type_v = GGML_TYPE_F32;
  char architecture[64] = "";
  llama_model_meta_val_str(model, "general.architecture", architecture, sizeof architecture);
  const bool needs_flash = std::string(architecture) == "minimax-m3";  // or it ignores the indexer
  settings.flash_attn_type = needs_flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  settings.embeddings = kind != "logits";
  if (kind == "states") settings.pooling_type = LLAMA_POOLING_TYPE_NONE;
  llama_context* context = llama_init_from_model(model, settings);
  if (!context) return 1;
  if (count > 4) {
    llama_adapter_lora* adapter = llama_adapter_lora_init(model, arguments[4]);
    float scale = 1;
    if (!adapter || llama_set_adapters_lora(context, &adapter, 1, &scale)) return 1;
  }

  if (llama_model_has_encoder(model)) {
    if (!process(context, LLAMA_PROCESS_TYPE_ENCODE, tokens)) return 1;
    tokens = {tokens.rbegin(), tokens.rend()};  // for the decoder, as in `families.output`
  }
  if (llama_model_has_decoder(model) && !process(context, LLAMA_PROCESS_TYPE_DECODE, tokens)) return 1;

  const auto print = [](const float* values, size_t size) { return values && fwrite(values, 4, size, stdout) == size; };
  const bool ranks = llama_pooling_type(context) == LLAMA_POOLING_TYPE_RANK;
  const size_t width = ranks ? llama_model_n_cls_out(model) : llama_model_n_embd_out(model);
  if (kind == "pooled") return !print(llama_get_embeddings_seq(context, 0), width);
  for (int i = 0; i < int(tokens.size()); ++i) {
    const size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    if (kind == "logits" ? !print(llama_get_logits_ith(context, i), vocabulary)
                         : !print(llama_get_embeddings_ith(context, i), width))
      return 1;
  }
}
