#!/usr/bin/env bash
# Writes stand-ins for what Bazel 7 would download, so that the tests need no Bazel registry.
#
#   bazel-offline.sh FOLDER INSTALL_BASE
#
# FOLDER/bzlmod.bazelrc and FOLDER/workspace.bazelrc then select them. The rules in the stand-in for
# rules_cc are Bazel's own, as they are in the real one under Bazel 7.
set -euo pipefail

folder=$(realpath -m "$1")
install_base=$2
mkdir -p "$folder/registry"
cd "$folder"

put() { # put FILE < TEXT, in a package
    mkdir -p "$(dirname "$1")"
    touch "$(dirname "$1")/BUILD"
    cat > "$1"
}
natives() {
    for rule; do printf 'def %s(**attributes):\n    native.%s(**attributes)\n\n' "$rule" "$rule"; done
}

echo '{}' > registry/bazel_registry.json
printf 'common --%s\n' repository_disable_download noenable_bzlmod > workspace.bazelrc
printf 'common --%s\n' repository_disable_download enable_bzlmod noenable_workspace lockfile_mode=off \
    "registry=file://$folder/registry" "override_module=platforms=$folder/platforms" > bzlmod.bazelrc

for module in rules_cc rules_java rules_license rules_proto rules_python buildozer protobuf zlib apple_support; do
    echo "module(name = \"$module\")" | put "$module/MODULE.bazel"
    touch "$module/WORKSPACE"
    echo "common --override_module=$module=$folder/$module" >> bzlmod.bazelrc
done
natives cc_library cc_binary cc_test cc_import cc_toolchain cc_toolchain_suite | put rules_cc/cc/defs.bzl
natives py_library py_binary py_test | put rules_python/python/defs.bzl
echo 'def bzl_library(**attributes): pass' | put bazel_skylib/bzl_library.bzl
touch bazel_skylib/WORKSPACE
for module in rules_cc rules_python bazel_skylib; do
    echo "common --override_repository=$module=$folder/$module" >> workspace.bazelrc
done

cp -R "$install_base/platforms" .
chmod -R u+w platforms
cat > platforms/MODULE.bazel << 'END'
module(name = "platforms")
use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")
END
