"""Made-up secrets, with `{}` for the part that must not show, and settings that only look like them."""

_NAMES = (
    "token Authorization AWS_SESSION_TOKEN hub_token judge_key wandb_key OPENAI_KEY JUDGE_KEY_PROD HF_TOKEN_WRITE "
    "OPENAI_API_KEY_2 apiKey X-Api-Key Ocp-Apim-Subscription-Key hftoken use_auth_token api_keys client_secret "
    "SECRET_KEY_BASE PGPASSWORD db_pass MYSQL_PWD GITHUB_PAT passphrase credentials Cookie SENTRY_DSN slack_webhook "
    "connection_string secrets.judge"
)
_VALUES = [
    "https://judge.example/v1?api_key={}",
    "https://judge.example/v1?model=a&key={}&x=1",
    "https://judge.example/v1?access_token={}#top",
    "https://blob.example/a?sv=2024&sig={}%3D",
    "https://s3.example/a?X-Amz-Expires=60&X-Amz-Signature={}",
    "https://functions.example/score?code={}",
    "https://me:{}@judge.example",
    "https://me:a/b@{}@judge.example",
    "redis://:{}@cache.example:6379/0",
    "https://{}@git.example/a.git",
    "https://hooks.slack.com/services/T0/B0/{}",
    "https://discord.com/api/webhooks/1/{}",
    "https://team.webhook.office.com/webhookb2/{}",
    "https://open.feishu.cn/open-apis/bot/v2/hook/{}",
    "https://api.telegram.org/bot123456:{}AAAAAAAAAAAAAAAA/send",
    "Server=db;Uid=me;Pwd={};Timeout=3",
    "AccountName=a;AccountKey={}==;Suffix=b",
    "Bearer {}1",
    "curl -u me:{} https://judge.example",
    "serve --api-key {} --port 1",
    "hf_{}AbCdEfGhIjKlMnOpQrStUvWxY",
    "sk-proj-{}0123456789",
    "ghp_{}0123456789",
    "xoxb-1234-5678-{}",
    "AIza{}0123456789",
    "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{}",
    "q7Zr2Lx9Kp4Tn1Vb8Mc3{}Wd6Hs5Jf0",
    "-----BEGIN RSA PRIVATE KEY----- {} -----END RSA PRIVATE KEY-----",
]
PLANTED = [(name, "{}") for name in _NAMES.split()] + [("judge", value) for value in _VALUES]

SETTINGS = [
    ("model", "/ckpt/hf_qwen2-7b-sft-step1000"),
    ("model", "hf_llama3-8b-base-step0"),
    ("model", "/ckpt/hf_Qwen25Math7BInstruct"),
    ("checkpoint", "sk-baseline-qwen2-7b-step1000"),
    ("end_token", "X"),
    ("end_token", "ENDOFANSWER"),
    ("pad_token", "<pad>"),
    ("answer_token", "####"),
    ("mystery_token", "<|x|>"),
    ("eos_token_id", "151645"),
    ("max_token", "100000"),
    ("max_new_tokens", "100000"),
    ("token_aggregation", "sequence"),
    ("tokenizer_path", "org/tokenizer"),
    ("use_auth_token", "True"),
    ("reward_key", "exact_match"),
    ("data.prompt_key", "messages"),
    ("reward_fn_key", "data_source"),
    ("gold_key", "answer"),
    ("api_key_env", "JUDGE_KEY"),
    ("api_key", "EMPTY"),
    ("forward_pass", "fused"),
    ("author", "someone"),
    ("judge", "http://judge.example:8000/v1?model=big&max_tokens=512"),
    ("dataset", "hf://datasets/org/name@main"),
]
