@echo off
rem Installs or upgrades claude-notify. install.cmd --help lists the options.
setlocal
set "check=import sys; sys.exit(sys.version_info < (3, 9))"
set "python=py -3"
%python% -c "%check%" >nul 2>nul || set "python=python"
%python% -c "%check%" >nul 2>nul
if errorlevel 1 (
    echo claude-notify needs Python 3.9 or later, as py or python on PATH. 1>&2
    exit /b 1
)
%python% -B -Xutf8 "%~dp0install.py" %*
exit /b %errorlevel%
