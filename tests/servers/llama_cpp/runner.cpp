// Runs a GGUF file in llama.cpp's library, on one thread.
//   runner GGUF logits TOKEN...   writes each token's logits as float32
//   runner GGUF answer QUESTION   writes the greedy answer, asked through the file's own chat template
#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include "llama.h"

using Tokens = std::vector<llama_token>;

static int write_logits(llama_context* context, const llama_vocab* vocab, const Tokens& tokens) {
  for (llama_token token : tokens) {
    if (llama_decode(context, llama_batch_get_one(&token, 1))) return 1;
    fwrite(llama_get_logits_ith(context, -1), sizeof(float), llama_vocab_n_tokens(vocab), stdout);
  }
  return 0;
}

static int write_answer(llama_context* context, const llama_vocab* vocab, const char* question) {
  const llama_chat_message message{"user", question};
  const char* chat_template = llama_model_chat_template(llama_get_model(context), nullptr);
  char text[1024];
  const int length = llama_chat_apply_template(chat_template, &message, 1, true, text, sizeof text);
  if (!chat_template || length < 0 || length > int(sizeof text)) return 1;
  Tokens tokens(sizeof text);
  tokens.resize(llama_tokenize(vocab, text, length, tokens.data(), tokens.size(), true, true));
  for (int step = 0; step < 16; ++step) {
    if (llama_decode(context, llama_batch_get_one(tokens.data(), tokens.size()))) return 1;
    const float* logits = llama_get_logits_ith(context, -1);
    tokens = {llama_token(std::max_element(logits, logits + llama_vocab_n_tokens(vocab)) - logits)};
    if (llama_vocab_is_eog(vocab, tokens[0])) break;
    fwrite(text, 1, llama_token_to_piece(vocab, tokens[0], text, sizeof text, 0, false), stdout);
  }
  return 0;
}

static void log_errors(ggml_log_level level, const char* text, void*) {
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int argc, char** argv) {
  if (argc < 4) return 2;
  llama_log_set(log_errors, nullptr);
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params options = llama_context_default_params();
  options.n_ctx = 256;
  options.n_threads = options.n_threads_batch = 1;
  llama_context* context = llama_init_from_model(model, options);
  if (!context) return 1;
  const llama_vocab* vocab = llama_model_get_vocab(model);
  if (std::string(argv[2]) == "answer") return write_answer(context, vocab, argv[3]);
  Tokens tokens;
  for (int index = 3; index < argc; ++index) tokens.push_back(std::stoi(argv[index]));
  return write_logits(context, vocab, tokens);
}
