# Runs one command in the shell that the last one left: its folder, variables, functions,
# aliases, shopt settings and umask. Each command has a process of its own, so that killing it,
# `exit` or `exec` cannot break the shell or end what earlier commands put in the background.
#
#   $1 the folder for the state    $2 a file for this process's id
#   $3 where the shell starts      $4 the command, which otherwise comes on standard input

__sb_dir=$1
echo $$ >"$2"
if [ $# -gt 3 ]; then __sb_command=$4; else IFS= read -rd '' __sb_command; fi
exec </dev/null

# Only changes to the sandbox's own variables are saved, which keeps its secrets off the disk.
__sb_given=$(compgen -e)
for __sb_name in $__sb_given; do printf -v "__sb_was_$__sb_name" %s "${!__sb_name}"; done 2>/dev/null

__sb_save() {
  set +aeuvxC
  trap - ERR DEBUG
  local __sb_name __sb_was
  {
    printf '__sb_folder=%q\n' "$PWD"
    umask -p
    shopt -p
    while IFS= read -r __sb_name; do
      declare -p "$__sb_name" >/dev/null || echo "unset $__sb_name"
    done <<<"$__sb_given"
    while IFS= read -r __sb_name; do
      case $__sb_name in
        __sb_* | _ | BASH | BASHOPTS | BASHPID | BASH_* | COMP_WORDBREAKS | DIRSTACK | EPOCHREALTIME | \
          EPOCHSECONDS | EUID | FUNCNAME | GROUPS | HISTCMD | LINENO | PIPESTATUS | PPID | PWD | \
          RANDOM | SECONDS | SHELLOPTS | SHLVL | SRANDOM | UID) continue ;;
      esac
      __sb_was=__sb_was_$__sb_name
      [[ ${!__sb_was+set} && ${!__sb_was} == "${!__sb_name}" ]] || declare -p "$__sb_name"
    done <<<"$(compgen -v)"
    declare -f
    declare -Fx
    alias -p
  } >"$__sb_dir/draft"
  command -p mv -f "$__sb_dir/draft" "$__sb_dir/state"
}

# One group, which bash parses before a command's aliases or open quotes can affect it.
{
  shopt -s expand_aliases
  __sb_folder=$3
  [ ! -f "$__sb_dir/state" ] || . "$__sb_dir/state" 2>/dev/null
  __sb_old=${OLDPWD-}
  if ! builtin cd -- "$__sb_folder" 2>/dev/null; then
    builtin cd -- "$3" || exit
    echo "$__sb_folder is gone, so the command was not run. The shell is now in $PWD." >&2
    __sb_command='(exit 1)'
  fi
  OLDPWD=$__sb_old
  set --

  # Saved on both ways out, since a command may call `exit` or set a trap of its own.
  trap '{ __sb_save; } 2>/dev/null' EXIT
  eval "$__sb_command"
  { __sb_status=$?; __sb_save; } 2>/dev/null
  case $(trap -p EXIT) in *__sb_save*) trap - EXIT ;; esac
  exit "$__sb_status"
}
