# shellcheck shell=bash
# Completes the subcommands and options of tutti, which it reads from the command's own help.

_tutti() {
  local word=${COMP_WORDS[COMP_CWORD]} index names
  for ((index = 1; index < COMP_CWORD; ++index)); do
    [[ ${COMP_WORDS[index]} == -- ]] || continue
    # The words after it are another program's.
    if declare -F _command_offset >/dev/null; then _command_offset $((index + 1)); fi
    return
  done
  if ((COMP_CWORD == 1)); then
    names=$("$1" --help 2>/dev/null | grep -oE '^  [a-z][a-z-]*|--[a-z][a-z-]*')
  elif [[ $word == -* ]]; then
    names=$("$1" "${COMP_WORDS[1]}" --help 2>/dev/null | grep -E '^ +-' | grep -oE -- '--[a-z][a-z-]*')
  fi
  mapfile -t COMPREPLY < <(compgen -W "$names" -- "$word" | sort -u)
}

complete -o default -F _tutti tutti
