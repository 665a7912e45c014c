# TensorFlow's sources, as `tensorflow-src`.
params:
  tf_url: {default: "https://github.com/tensorflow/tensorflow.git", env: TF_REPO, help: TensorFlow's repository}
  tf_ref: {default: v2.2.0, help: "Its branch, tag or commit, or a pull request's number"}
  tf_history: {type: bool, default: false, help: Fetch its history too. Without it tf.__git_version__ is "unknown"}

vars:
  is_pull_request: ${{ tf_ref | length < 7 and tf_ref == tf_ref | version | join }}

nodes:
  tensorflow-src:
    git:
      url: ${{ tf_url }}
      ref: ${{ 'pull/' ~ tf_ref ~ '/head' if is_pull_request else tf_ref }}
      keep_git: ${{ tf_history }}
