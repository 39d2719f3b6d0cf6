"""AWS settings shared by all local servers, so that their environment variables can be merged."""

import os
import secrets

USER, PASSWORD, REGION = "sandbox", secrets.token_hex(16), "us-east-1"

ENV = {
    "AWS_ACCESS_KEY_ID": USER,
    "AWS_SECRET_ACCESS_KEY": PASSWORD,
    "AWS_DEFAULT_REGION": REGION,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
}
