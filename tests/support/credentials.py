"""Credentials in their issuers' shapes. They are made at run time, so that no scanner flags this file."""

import random
import re
import string

ALPHABETS = {
    "a": string.ascii_letters + string.digits,
    "u": string.ascii_letters + string.digits + "_-",
    "b": string.ascii_letters + string.digits + "+/",
    "p": string.ascii_letters + string.digits + "!$%&*/+-_",
    "P": string.ascii_letters + string.digits + "!#$%&()*+,-./:;=?@^_~",
    "h": "0123456789abcdef",
    "U": string.ascii_uppercase + "234567",
    "d": string.digits,
}
# {a36} is 36 characters of alphabet a. The last such run is the secret.
KINDS = {
    "OpenAI": "sk-proj-{u120}",
    "OpenAI, legacy": "sk-{a48}",
    "Anthropic": "sk-ant-api03-{u93}AA",
    "OpenRouter": "sk-or-v1-{h64}",
    "DeepSeek": "sk-{h32}",
    "Groq": "gsk_{a52}",
    "xAI": "xai-{a80}",
    "Hugging Face": "hf_{a34}",
    "Google API key": "AIza{u35}",
    "Google client secret": "GOCSPX-{u28}",
    "Google access token": "ya29.{u140}",
    "GitHub": "ghp_{a36}",
    "GitHub, fine-grained": "github_pat_{a22}_{a59}",
    "GitLab": "glpat-{u20}",
    "AWS key id": "AKIA{U16}",
    "AWS temporary key id": "ASIA{U16}",
    "AWS secret key": "aws_secret_access_key = {b40}",
    "Azure storage": "AccountName=shop;AccountKey={b86}==;EndpointSuffix=core",
    "Slack": "xoxb-{d12}-{d13}-{a24}",
    "Slack webhook": "https://hooks.slack.com/services/T{U8}/B{U10}/{a24}",
    "Discord webhook": "https://discord.com/api/webhooks/{d18}/{u68}",
    "Telegram": "{d10}:AA{u33}",
    "Stripe": "sk_live_{a99}",
    "Stripe webhook": "whsec_{a32}",
    "SendGrid": "SG.{u22}.{u43}",
    "Twilio": "SK{h32}",
    "Mailgun": "key-{h32}",
    "Shopify": "shpat_{h32}",
    "DigitalOcean": "dop_v1_{h64}",
    "Databricks": "dapi{h32}",
    "Docker": "dckr_pat_{u27}",
    "Vault": "hvs.{u90}",
    "npm": "npm_{a36}",
    "PyPI": "pypi-AgEIcHlwaS5vcmc{u100}",
    "JWT": "eyJhbGciOiJIUzI1NiJ9.eyJ{u60}.{u43}",
    "bearer token": "Authorization: Bearer {a40}",
    "after an escape in JSON": '"line\\nghp_{a36}"',
    "URL password": "postgres://app:{a3}/{p14}@db/shop",
    "URL password, user with @": "smtp://bob@shop.invalid:{a5}${a12}@mail:587",
    "JDBC": "jdbc:mysql://db/shop?user=app&password={a16}",
    "YAML password": "password: {a2}{p18}",
    "YAML password with punctuation": "password: {a2}{P14}7",
    "in a quoted list item": '- "POSTGRES_PASSWORD={a20}"',
    "in escaped JSON": '{\\"password\\": \\"{a20}\\"}',
    "URL password before a variable": "postgres://app:{a20}@$HOST/shop",
    "quoted secret": 'CLIENT_SECRET = "{h40}"',
    "kubeconfig": "client-key-data: {b900}",
}


def make(kind, seed):
    """A line with a credential in it, and the secret part."""
    chance, runs = random.Random(f"{kind} {seed}"), []

    def run(match):
        runs.append("".join(chance.choices(ALPHABETS[match[1]], k=int(match[2]))))
        return runs[-1]

    return re.sub(r"\{(\w)(\d+)\}", run, KINDS[kind]), runs[-1]


def is_masked(mask, kind, seed):
    line, secret = make(kind, seed)
    masked = mask(f"x = 1\n  {line}\ny = 2")
    return secret[:8] not in masked and secret[-8:] not in masked
