# Sourced by the tools that unpack Debian packages into the working folder. It installs nothing.
mirror=$(awk '/^URIs:/ {print $2; exit}' /etc/apt/sources.list.d/debian.sources)

# unpack SUITE ARCHITECTURE FOLDER APT-ARGUMENTS...
unpack() {
  local state=$PWD/apt folder=$3
  rm -rf "$state" "$folder"
  mkdir -p "$state"/{lists/partial,archives/partial,none} "$folder" && : >"$state/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" >"$state/sources.list"
  local apt=(apt-get -qq -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state"
    -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts="$state/none"
    -o APT::Architecture="$2" -o APT::Architectures="$2" -o APT::Sandbox::User="$(id -un)")
  shift 3
  "${apt[@]}" update --error-on=any
  (cd "$state/archives" && "${apt[@]}" "$@")
  for deb in "$state"/archives/*.deb; do dpkg -x "$deb" "$folder"; done
  [[ -e $folder/lib ]] || ln -s usr/lib "$folder/lib"
  rm -r "$state"
}

with_needs=(install -y --download-only --no-install-recommends)
