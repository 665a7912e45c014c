set -eu
case $TARGET_PLATFORM in sandybridge | haswell | skylake | icelake) ;; *) exit 1 ;; esac
case "$PYTHON $PIP $WHL_DIR" in "python3 pip3 /tmp/pip3" | "python pip /tmp/pip") ;; *) exit 1 ;; esac
for flag; do
  case $flag in --disable-v2 | --secure-build | --enable-bfloat16 | --enable-dnnl1 | --nightly_flag) ;; *) exit 1 ;; esac
done
echo $(cat /VERSION) $TARGET_PLATFORM $PYTHON "$@" ${BAZEL_VERSION-} ${HOROVOD_VERSION-} > /settings

# The image's "Python" knows two programs. A version that ends in -plain stands for a build that lost MKL.
case $(cat /VERSION) in *-plain) mkl=False ;; *) mkl=True ;; esac
cat > "/bin/$PYTHON" <<END
#!/bin/sh
case \$2 in
  *pywrap_tensorflow*IsMklEnabled*) echo $mkl ;;
  *horovod*) [ "${ENABLE_HOROVOD-}" = yes ] ;;
  *) exit 1 ;;
esac
END
chmod +x "/bin/$PYTHON"
