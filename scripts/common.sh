# shellcheck shell=bash
# Shared by the scripts, which source it from the repository's root.

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        sudo "$@"
    fi
}

# LLVM 22 is in Debian 12's security suite, which debootstrap leaves out. It lies beside the main archive.
add_security_suite() {
    local mirror
    # shellcheck disable=SC2016 # These are apt's own variables.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Codename: bookworm' | sed -n 1p)
    if [[ -n $mirror && -z $(apt-get indextargets 'Codename: bookworm-security') ]]; then
        echo "$0: adding Debian's security suite to /etc/apt/sources.list.d" >&2
        echo "deb ${mirror%/}-security bookworm-security main" |
            as_root tee /etc/apt/sources.list.d/bookworm-security.list >/dev/null
        as_root apt-get update --quiet || true
    fi
}

# Installs those of the named Debian packages that are missing.
install_packages() {
    local package missing=()
    for package in "$@"; do
        if [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
            missing+=("$package")
        fi
    done
    if ((${#missing[@]} == 0)); then
        return
    fi
    if ! command -v apt-get >/dev/null; then
        echo "$0: this is not Debian, so install the equivalents of: ${missing[*]}" >&2
        return
    fi
    # One unreachable source fails the update; the install says whether that matters.
    as_root apt-get update --quiet || true
    add_security_suite
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install --quiet --yes --no-install-recommends "${missing[@]}"
}

# Unpacks Debian 12's source packages into root/ in the current folder, which is for scratch.
# The system's package lists stay as they are.
unpack_sources() {
    local mirror options package
    mkdir -p {lists,archives}/partial root
    # shellcheck disable=SC2016 # apt expands it
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Codename: bookworm' | sed -n 1p)
    echo "deb-src $mirror bookworm main" >sources.list
    options=(-o Dir::Etc::sourcelist="$PWD/sources.list" -o Dir::Etc::sourceparts=- -o Dir::State="$PWD"
        -o Dir::State::status=/dev/null -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)"
        -o Acquire::Languages=none --quiet=2)
    apt-get "${options[@]}" update --error-on=any
    apt-get "${options[@]}" source --download-only "$@" >&2
    for package in "$@"; do
        dpkg-source --no-check --no-copy -q --extract "$package"_*.dsc "root/$package"
    done
}

# Unpacks the packages, without their dependencies, into the named folder under the target folder.
fetch_from_conda_forge() {
    local folder
    folder=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}/$1")
    shift
    if [[ $(cat "$folder/packages" 2>/dev/null) == "$*" ]]; then
        return
    fi
    if ! command -v micromamba >/dev/null; then
        echo "$0: some of the tests' programs come from conda-forge, so install micromamba" >&2
        exit 1
    fi
    rm -rf "$folder"
    micromamba create --yes --quiet --no-deps --channel conda-forge --prefix "$folder" "$@"
    echo "$*" >"$folder/packages"
}
